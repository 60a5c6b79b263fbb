"""The command line. Nothing here imports torch until a command runs, so that --help is instant."""
