"""From what users hand over to what compiled code needs."""
