"""The CUDA back end: codegen/ writes C++ on the templates in kernels/, and runtime/ runs it."""
