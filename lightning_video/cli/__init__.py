"""What only the commands need."""
