"""From a symbolic graph to evidence. Nothing is evaluated here."""
