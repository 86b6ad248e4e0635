// Whole LogFMT-10 messages. Where a group is in the message depends on how many raw groups come
// before it, so the blocks count them along a chain.
#include "chain.cuh"
#include "logfmt.cuh"

namespace clique {

// The length of `groups` groups, of which `raw` are raw.
template <class Count>
__device__ inline Count length_of(Count groups, u32 raw) {
  return groups * kCastBytes + Count(raw) * (kRawBytes - kCastBytes);
}

struct Message {
  u8* values;  // aligned to a pack
  u8* wire;    // aligned to a word
  u64 count;
  u64 wire_bytes;
  Chain chain;
  u32 codec, unused;

  __device__ u64 groups() const { return count / kGroup; }
  __device__ u32 tail() const { return count % kGroup; }  // values past the last group
  __device__ u32* meta() const { return reinterpret_cast<u32*>(wire); }
  __device__ u64 offset(u64 group, u32 raw_before) const {
    return groups() * kMetaBytes + length_of(group, raw_before);
  }
};

// The groups that a warp takes: `most` of them, unless the message ends first.
struct Stretch {
  __device__ Stretch(const Message& message, u32 most)
      : first((u64(blockIdx.x) * kWarps + warp()) * most),
        groups(min(message.groups() - min(first, message.groups()), u64(most))) {}

  const u64 first;
  const u32 groups;
};

// All that encoding uses of the grid that one of the team holds. The whole warp calls it.
__device__ inline Grid grid_of_member(Grid grid, u32 member) {
  grid.boost = __shfl_sync(kWholeWarp, grid.boost, member, kTeam);
  grid.lo = __shfl_sync(kWholeWarp, grid.lo, member, kTeam);
  grid.per_unit = __shfl_sync(kWholeWarp, grid.per_unit, member, kTeam);
  grid.offset = __shfl_sync(kWholeWarp, grid.offset, member, kTeam);
  return grid;
}

// A warp lays its groups out in shared memory while the chain finds out where they go.
extern "C" __global__ void __launch_bounds__(CODEC_THREADS, 4)
encode(const __grid_constant__ Message message) {
  constexpr u32 kGroups = ENCODE_GROUPS / kWarps, kTeams = kWarp / kTeam, kRounds = kGroups / kTeams;
  __shared__ Pack benches[kWarps][kGroups * kRawBytes / sizeof(Pack)];
  const Stretch own(message, kGroups);
  const u32 team = lane() / kTeam, member = lane() % kTeam;
  const auto exists = [&](u32 round) { return round * kTeams + team < own.groups; };

  const Share* const in = reinterpret_cast<const Share*>(message.values) + own.first * kTeam;
  Share values[kRounds] = {};
#pragma unroll
  for (u32 round = 0; round < kRounds; ++round)
    if (exists(round)) values[round] = in[round * kWarp + lane()];
  load_corrections();

  // A team's members each keep the metadata of one round, and bit `lane` says if that is raw.
  u32 kept = 0;
#pragma unroll
  for (u32 round = 0; round < kRounds; ++round)
    if (const u32 meta = survey(values[round]); round == member) kept = meta;
  const bool keeps = member < kRounds && exists(member);
  if (keeps) message.meta()[own.first + member * kTeams + team] = kept;
  const u32 raw = __ballot_sync(kWholeWarp, keeps && !is_cast(kept, message.codec));
  const Counted counted = message.chain.offer(__popc(raw));

  const Grid grid = grid_of<One>(kept);  // means nothing if the group is raw
  u32* const bench = reinterpret_cast<u32*>(benches[warp()]);
#pragma unroll
  for (u32 round = 0; round < kRounds; ++round) {
    constexpr u32 kFirstMembers = 0x01010101;
    const u32 earlier_rounds = kFirstMembers * ((1u << round) - 1);
    const u32 earlier_teams = kFirstMembers << round & ((1u << team * kTeam) - 1);
    const u32 before = __popc(raw & (earlier_rounds | earlier_teams));
    u32* const words = bench + length_of(round * kTeams + team, before) / 4;
    const Grid its = grid_of_member(grid, round);
    if (raw >> (team * kTeam + round) & 1) {
      reinterpret_cast<Share*>(words)[member] = values[round];
    } else if (exists(round)) {
      const Share packet = make_packet(values[round], its);
#pragma unroll
      for (u32 word = 0; word < 5; ++word) words[5 * member + word] = packet.word(word);
    }
  }

  const u32 before = message.chain.total_before(counted);
  u32* const out =
      reinterpret_cast<u32*>(message.wire + message.offset(own.first, before + counted.before));
  const u32 words = length_of(own.groups, __popc(raw)) / 4;
#pragma unroll 4
  for (u32 word = lane(); word < words; word += kWarp) out[word] = bench[word];

  if (!message.chain.last() || threadIdx.x >= message.tail()) return;
  u8* const end = message.wire + message.offset(message.groups(), before + counted.all);
  reinterpret_cast<u16*>(end)[threadIdx.x] =
      reinterpret_cast<const u16*>(message.values)[message.groups() * kGroup + threadIdx.x];
}

// Here the warp shares a group, so that each thread stores one pack of floats: a quarter of a
// packet. A warp reads nothing if the metadata puts its groups past the end of the message.
extern "C" __global__ void __launch_bounds__(CODEC_THREADS)
decode(const __grid_constant__ Message message) {
  static_assert(DECODE_GROUPS == CODEC_THREADS);
  const Stretch stretch(message, kWarp);
  const u64 first = stretch.first;
  const u32 groups = stretch.groups;
  const u32 meta = lane() < groups ? message.meta()[first + lane()] : 0;
  load_corrections();
  const u32 raw = __ballot_sync(kWholeWarp, lane() < groups && !is_cast(meta, message.codec));
  const Counted counted = message.chain.offer(__popc(raw));
  const Grid own = grid_of<One>(meta);  // means nothing if the group is raw
  const u32 before = message.chain.total_before(counted);

  const u64 end = message.offset(message.groups(), before + counted.all);
  if (message.chain.last() && threadIdx.x < message.tail() &&
      end + 2 * message.tail() <= message.wire_bytes)
    reinterpret_cast<u32*>(message.values)[message.groups() * kGroup + threadIdx.x] =
        u32(reinterpret_cast<const u16*>(message.wire + end)[threadIdx.x]) << 16;

  const u64 start = message.offset(first, before + counted.before);
  if (start + length_of(groups, __popc(raw)) > message.wire_bytes) return;
  const u32* const in = reinterpret_cast<const u32*>(message.wire + start);
  Pack* const out = reinterpret_cast<Pack*>(message.values) + first * kWarp + lane();
  const u32 packet = lane() / 4, quarter = lane() % 4;
  constexpr u32 kBatch = 4;  // groups whose loads are in flight together
#pragma unroll 1
  for (u32 done = 0; done < groups; done += kBatch) {
    u32 low[kBatch], high[kBatch], signs[kBatch];
#pragma unroll
    for (u32 index = 0; index < kBatch; ++index) {
      const u32 group = done + index < groups ? done + index : done;
      const u32 bytes = length_of(group, __popc(raw & ((1u << group) - 1)));
      const u32 at = bytes / 4 + (raw >> group & 1 ? 2 * lane() : 5 * packet + quarter);
      low[index] = in[at];
      high[index] = in[at + 1];
      signs[index] = in[bytes / 4 + 5 * packet + 4];
    }
#pragma unroll
    for (u32 index = 0; index < kBatch; ++index) {
      const u32 group = done + index;
      const float amax = __shfl_sync(kWholeWarp, own.amax, group);
      const float step = __shfl_sync(kWholeWarp, own.step, group);
      Pack floats = {{low[index] << 16, low[index] & 0xffff0000, high[index] << 16,
                      high[index] & 0xffff0000}};
      if (!(raw >> group & 1)) {
        const u64 codes = (low[index] | u64(high[index]) << 32) >> 4 * quarter;
        const u32 four = signs[index] >> 4 * quarter;
#pragma unroll
        for (u32 value = 0; value < 4; ++value)
          floats.words[value] = One::bits(value_of(
              level_of<One>(codes >> 9 * value, four << (15 - value) & kSign, amax, step)));
      }
      if (group < groups) store_data(out + group * kWarp, floats);
    }
  }
}

}  // namespace clique
