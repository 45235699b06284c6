"""What other libraries keep in ways that torch's protocols do not show."""
