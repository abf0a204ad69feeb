"""Matrix products: `tw.matmul` and `@`."""
