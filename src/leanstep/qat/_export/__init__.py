"""Writing a prepared model as an ONNX file, and checking that file."""
