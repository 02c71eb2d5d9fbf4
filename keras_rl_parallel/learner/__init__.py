"""Internal: devices, the tf.data feed and the fused update loop."""
