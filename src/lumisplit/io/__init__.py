"""Files in and out. The only place that converts units."""
