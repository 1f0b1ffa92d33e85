"""Renders the monitor's reports: a module for each command, and the tables that they share."""
