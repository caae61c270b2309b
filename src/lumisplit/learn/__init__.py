"""Networks, their training and their export. The only place that imports torch."""
