"""What commands return and show. Free of torch."""
