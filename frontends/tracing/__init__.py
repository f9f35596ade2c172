"""Tools that the tracing of every framework uses. None of them imports a framework."""
