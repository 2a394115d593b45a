// What one block of an attention kernel has to do: its rows, its tokens, and where its result goes.
#pragma once

#include "cuda/kernels/segment_view.cuh"

namespace kvx::cuda {

// The *places* [begin, end) among the tokens of a reach.
struct Stretch {
  KVX_INLINE int size() const { return end - begin; }
  // The token that is `offset` into the last `left` places. The last token stands in for those past
  // the end, so no unused slot is ever read.
  KVX_INLINE int token(int left, int offset) const {
    return token_in(reach, end - greater(left - offset, 1));
  }
  // The first place whose token is at least this one, or else the end.
  KVX_INLINE int place_of(int token) const {
    return lesser(token <= reach.leading ? token : greater(token - reach.skipped, reach.leading),
                  end);
  }

  Reach reach;
  int begin, end;
};

// The heads of a task are neighbours in the grid, as their bytes are in memory.
KVX_INLINE unsigned task_of_block(const WaveArguments& wave) { return blockIdx.x / wave.heads; }
KVX_INLINE int head_of_block(const WaveArguments& wave) {
  return static_cast<int>(blockIdx.x % wave.heads);
}

KVX_INLINE const Task& own_task(const WaveArguments& wave) {
  return wave.tasks[task_of_block(wave)];
}
KVX_INLINE Source own_source(const WaveArguments& wave) {
  const Task& task = own_task(wave);
  return task.part >= task.parts[kStored] ? kCopies : kStored;
}

// A partial result is a row's sums, and then its reference score and its total weight.
KVX_INLINE float* partial_at(const WaveArguments& wave, int64_t task, int head, int row) {
  const int64_t place = (task * wave.heads + head) * wave.unit_rows + row;
  return wave.partials + place * partial_stride(wave.sources[kStored].values.dim);
}

// A kernel makes a new view for work outside its loop, so that the loop need not hold its numbers.
class TaskView : public SegmentView {
 public:
  KVX_INLINE TaskView(const WaveArguments& launch, Source own)
      : SegmentView(launch.sources[own],
                    launch.sources[own].tables.segments[own_task(launch).segment],
                    head_of_block(launch)),
        wave(launch),
        task(own_task(launch)),
        source(own) {}
  KVX_INLINE TaskView renewed() const { return {wave, source}; }

  KVX_INLINE QueryRow row(int index) const { return row_in(task, index); }
  KVX_INLINE int last_query() const { return row(task.rows - 1).query; }
  KVX_INLINE Reach whole_reach() const { return reach(task.first_query, last_query()); }

  // The task's part of a reach, in whole tiles. The length may be known only here, so the task says
  // which part it is and not where that lies.
  KVX_INLINE Stretch stretch(Reach whole, unsigned tile_tokens) const {
    const int part = source == kCopies ? task.part - task.parts[kStored] : task.part;
    const int parts = task.parts[source];
    const unsigned tiles = (whole.visible + tile_tokens - 1) / tile_tokens;
    const int64_t each =
        greater<int64_t>(int64_t{(tiles + parts - 1) / parts} * tile_tokens, kLeastPartTokens);
    return {whole, static_cast<int>(lesser<int64_t>(part * each, whole.visible)),
            static_cast<int>(lesser<int64_t>((part + 1) * each, whole.visible))};
  }

  KVX_INLINE float* partial(int index) const {
    return partial_at(wave, task_of_block(wave), head_of_block(wave), index);
  }

  const WaveArguments& wave;
  const Task& task;
  const Source source;
};

}  // namespace kvx::cuda
