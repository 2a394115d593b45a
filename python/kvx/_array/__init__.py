"""What makes `kvx.Array` an array. The bindings hold its memory, and share it through DLPack."""
