// Stores one head of one token, with a SIMD group.
#pragma once

#include "metal/shaders/rows.metal"

// One head of the tensor that is being stored, from one token.
template <int Dim>
struct Source {
  // The members of a cohort have consecutive places.
  KVX_INLINE void read(int offset, thread float* row) const {
    read_row<Dim>(tensor + row_at(*rows, place->batch, place[offset].token, head), *rows, lane,
                  row);
  }

  device const uchar* tensor;
  constant TensorArgument* rows;
  device const TokenPlace* place;
  int head;
  int lane;
};

// The planes of a layer's keys, or values.
struct Target {
  constant StoredArgument* stored;
  device uchar* codes;
  device float* scales;
};

KVX_INLINE device const uchar* frame_of(device const TokenPlace* places,
                                        device const TokenPlace& place) {
  return reinterpret_cast<device const uchar*>(places) + place.frame_at;
}

template <int Dim, typename Codec>
KVX_INLINE void store_row(Codec, Source<Dim> source, device const TokenPlace* places,
                          Target target) {
  constant StoredArgument& stored = *target.stored;
  const int slot = source.place->slot;
  float row[chunks_of(Dim)];
  source.read(0, row);
  if (stored.rotated != 0) rotate_row<Dim>(row, source.lane);
  device uchar* codes = target.codes + row_offset(stored, slot, source.head);
  device float* scale = target.scales + scale_index(stored, slot, source.head);
  encode_chunks<Codec, Warp>(row, Dim, source.lane, codes, scale, stored.scale_slot_stride != 0);
}

template <int Dim>
KVX_INLINE void store_row(Kv4, Source<Dim> source, device const TokenPlace* places, Target target) {
  device const TokenPlace& place = *source.place;
  float row[chunks_of(Dim)];
  float centre[chunks_of(Dim)];
  centred_lane<Dim>(*target.stored, frame_of(places, place), source.head, source.lane)
      .store(target.codes, place.slot, place.is_in_whole_cohort != 0, source, row, centre);
}
