"""ONNX models before sizes are bound: what the ONNX frontend and the runtimes that rewrite its graph share."""
