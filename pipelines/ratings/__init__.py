"""Tables of who rated what: reading them, splitting them, and drawing negatives."""
