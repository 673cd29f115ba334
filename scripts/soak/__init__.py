"""`make soak`: many mixed requests against a real server, which must lose and leak nothing."""
