"""The CPU matmul: blocking, packing, arithmetic and the template that combines them."""
