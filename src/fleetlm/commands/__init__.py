"""One file per subcommand of `fleetlm`."""
