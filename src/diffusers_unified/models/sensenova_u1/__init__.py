"""The SenseNova-U1 network."""
