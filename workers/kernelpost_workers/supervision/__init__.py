"""Holds job leases and manages executor processes. It never loads a driver, so no kernel can block it."""
