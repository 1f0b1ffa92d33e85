"""Data from and to the host, other devices and other libraries."""
