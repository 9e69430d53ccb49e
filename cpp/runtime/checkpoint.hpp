#pragma once

namespace stanchion {

// Throws if the running `parallel_for` was interrupted or has failed. It is called between tasks;
// a task that can take long calls it too, every few milliseconds. Costs one reading of the clock.
void checkpoint();

}  // namespace stanchion
