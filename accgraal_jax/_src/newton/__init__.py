"""The Hessian, and the Newton system that termination and derivatives both solve."""
