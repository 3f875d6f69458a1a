"""Back ends: implementations of `interface.Backend`, each imported only when chosen."""
