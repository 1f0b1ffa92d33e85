"""The inspected process's side: `control_socket` takes requests, and `handlers` answers them."""
