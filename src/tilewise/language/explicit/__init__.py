"""What `@tw.kernel` adds to the language: threads, memory, and effects in order."""
