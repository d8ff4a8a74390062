"""Conversion of users' containers: their values, masks, times, units and labels."""
