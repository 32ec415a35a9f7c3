"""The stiff methods: rkc on a large system, and rodas5p on two small ones."""
