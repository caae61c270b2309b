"""UNMIX-ME (Smith et al.): a network that unmixes each pixel by spectrum and lifetime."""
