// The latency floor: every rank signals every peer and waits for all. Entering and leaving a call
// is just that.
__global__ void latency_floor(wb::Comm comm) {}
