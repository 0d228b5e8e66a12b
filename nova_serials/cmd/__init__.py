"""Entry points and commands: parse, call, print."""
