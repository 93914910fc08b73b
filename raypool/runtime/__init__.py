"""What all actors need from Ray and the OS: a base class, calls, streams and process set-up."""
