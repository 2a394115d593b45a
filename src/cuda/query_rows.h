// The jobs that treat each row of a call's queries, or of its results, by itself.
#pragma once

#include "cuda/work.h"

namespace kvx::cuda {

void launch_merge(Work& work, const MergeJob& job);
void launch_turn(Work& work, const TurnJob& job);

}  // namespace kvx::cuda
