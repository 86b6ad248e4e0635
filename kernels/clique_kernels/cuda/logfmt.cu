// Whole LogFMT-10 messages. A warp takes a tile of 32 groups. Where a tile is in the message
// depends on how many raw groups come before it, so one kernel counts them for the next.
#include "logfmt.cuh"

namespace clique {

struct Message {
  u8* values;  // aligned to a pack
  u8* wire;    // aligned to a word
  u64 count;
  u64 wire_bytes;
  u32* raw[3];     // zeroed: the raw groups in each tile, in each 32 tiles, and in each 1024
  u32* first_raw;  // zeroed: the complement of the first tile that has any
  u32 codec, unused;

  __device__ u64 groups() const { return count / kGroup; }
  __device__ u32 tiles() const { return (groups() + kWarp - 1) / kWarp; }
  __device__ u32* meta() const { return reinterpret_cast<u32*>(wire); }
  __device__ u64 offset(u64 group, u32 raw_before) const {
    return groups() * kMetaBytes + group * kCastBytes + u64(raw_before) * (kRawBytes - kCastBytes);
  }
};

constexpr u32 kWarps = CODEC_THREADS / kWarp;

__device__ inline u32 lane() { return threadIdx.x % kWarp; }
__device__ inline u32 warp() { return blockIdx.x * kWarps + threadIdx.x / kWarp; }

__device__ inline void note_raw(const Message& message, u32 tile, u32 raw) {
  if (!raw || lane()) return;
  message.raw[0][tile] = raw;
  atomicAdd(message.raw[1] + tile / 32, raw);
  atomicAdd(message.raw[2] + tile / 1024, raw);
}

__device__ inline u32 raw_before(const Message& message, u32 tile) {
  u32 sum = 0;
  if (lane() < tile % 32) sum += message.raw[0][tile / 32 * 32 + lane()];
  if (lane() < tile / 32 % 32) sum += message.raw[1][tile / 1024 * 32 + lane()];
#pragma unroll 1
  for (u32 index = lane(); index < tile / 1024; index += kWarp) sum += message.raw[2][index];
#pragma unroll
  for (u32 distance = 1; distance < kWarp; distance *= 2)
    sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  return sum;
}

// Writes a tile's metadata, and its groups from `out` on unless that is null. Returns how many
// are raw. The words go through shared memory, so that a team's stores are side by side.
__device__ inline u32 encode_tile(const Message& message, u32 tile, u8* out) {
  __shared__ Pack bench[CODEC_THREADS / kTeam][18];  // 16 would put all teams in the same banks
  Pack* const packs = bench[threadIdx.x / kTeam];
  u32* const words = reinterpret_cast<u32*>(packs);
  const u32 team = lane() / kTeam, member = lane() % kTeam;
  const u64 first = u64(tile) * kWarp;
  const u32 groups = message.groups() - first < kWarp ? message.groups() - first : kWarp;
  const Share* const shares = reinterpret_cast<const Share*>(message.values) + first * kTeam;

  u32 raw = 0;
  Share next = {};
  if (team < groups) next = shares[lane()];
#pragma unroll 1
  for (u32 done = 0; done < groups; done += kWarp / kTeam) {
    const u32 group = done + team;
    const Share values = next;
    if (group + kWarp / kTeam < groups) next = shares[done * kTeam + kWarp + lane()];
    const u32 meta = survey(values);
    const bool exists = group < groups, cast = is_cast(meta, message.codec);
    if (exists && member == 0) message.meta()[first + group] = meta;
    const u32 raw_teams = __ballot_sync(kWholeWarp, exists && !cast && member == 0);
    const u32 before = raw + __popc(raw_teams & ((1u << team * kTeam) - 1));
    raw += __popc(raw_teams);
    if (!out) continue;

    if (cast) {
      const Share packet = make_packet(values, meta);
#pragma unroll
      for (u32 word = 0; word < 5; ++word) words[5 * member + word] = packet.word(word);
    } else {
      packs[2 * member] = values.packs[0];
      packs[2 * member + 1] = values.packs[1];
    }
    __syncwarp();
    u32* const to =
        reinterpret_cast<u32*>(out + group * kCastBytes + before * (kRawBytes - kCastBytes));
#pragma unroll
    for (u32 word = 0; word < 8; ++word)
      if (exists && (word < 5 || !cast)) to[word * kTeam + member] = words[word * kTeam + member];
    __syncwarp();
  }
  return raw;
}

// Places every tile as if no group before it were raw, which is the usual case. Tiles that are
// known to come after a raw group are only counted.
extern "C" __global__ void __launch_bounds__(CODEC_THREADS)
encode(const __grid_constant__ Message message) {
  load_corrections();
  const u32 tile = warp();
  if (tile >= message.tiles()) return;
  const bool hopeful = __all_sync(kWholeWarp, ~load_relaxed(message.first_raw) > tile);
  u8* const out = message.wire + message.offset(u64(tile) * kWarp, 0);
  const u32 raw = encode_tile(message, tile, hopeful ? out : nullptr);
  note_raw(message, tile, raw);
  if (raw && hopeful && !lane()) atomicMax(message.first_raw, ~tile);
}

// Does the tiles again from the first with a raw group, and adds the values past the last group.
extern "C" __global__ void __launch_bounds__(CODEC_THREADS)
encode_rest(const __grid_constant__ Message message) {
  load_corrections();
  const u32 tiles = message.tiles();
#pragma unroll 1
  for (u64 tile = u64(~*message.first_raw) + warp(); tile < tiles; tile += gridDim.x * kWarps)
    encode_tile(message, tile,
                message.wire + message.offset(tile * kWarp, raw_before(message, tile)));
  if (warp()) return;
  u8* const tail = message.wire + message.offset(message.groups(), raw_before(message, tiles));
  for (u32 byte = lane(); byte < message.count % kGroup * 2; byte += kWarp)
    tail[byte] = message.values[message.groups() * kRawBytes + byte];
}

extern "C" __global__ void __launch_bounds__(CODEC_THREADS)
count_raw(const __grid_constant__ Message message) {
  const u64 group = u64(warp()) * kWarp + lane();
  const bool raw = group < message.groups() && !is_cast(message.meta()[group], message.codec);
  note_raw(message, warp(), __popc(__ballot_sync(kWholeWarp, raw)));
}

// Here the warp shares a group, so that each thread stores one pack of floats: a quarter of a
// packet. The warp after the last tile takes the values past the last group.
extern "C" __global__ void __launch_bounds__(CODEC_THREADS)
decode(const __grid_constant__ Message message) {
  load_corrections();
  const u32 tile = warp(), tiles = message.tiles(), tail = message.count % kGroup;
  if (tile > tiles) return;
  const u64 first = u64(tile) * kWarp;
  const u32 meta = first + lane() < message.groups() ? message.meta()[first + lane()] : 0;
  const u64 end = message.offset(message.groups(), raw_before(message, tiles));
  const u32 before = raw_before(message, tile);
  if (end + 2 * tail != message.wire_bytes) return;
  if (tile == tiles) {
    u32* const floats = reinterpret_cast<u32*>(message.values) + message.groups() * kGroup;
    for (u32 index = lane(); index < tail; index += kWarp)
      floats[index] = u32(reinterpret_cast<const u16*>(message.wire + end)[index]) << 16;
    return;
  }

  const u32 groups = message.groups() - first < kWarp ? message.groups() - first : kWarp;
  const u32 raw = __ballot_sync(kWholeWarp, !is_cast(meta, message.codec));
  const Grid own = grid_of<One>(meta);  // means nothing if the group is raw
  const u32* const in = reinterpret_cast<const u32*>(message.wire + message.offset(first, before));
  Pack* const out = reinterpret_cast<Pack*>(message.values) + first * kWarp + lane();
  const u32 packet = lane() / 4, quarter = lane() % 4;
  constexpr u32 kBatch = 4;  // groups whose loads are in flight together
#pragma unroll 1
  for (u32 done = 0; done < groups; done += kBatch) {
    u32 low[kBatch], high[kBatch], signs[kBatch];
#pragma unroll
    for (u32 index = 0; index < kBatch; ++index) {
      const u32 group = done + index < groups ? done + index : done;
      const u32 bytes = group * kCastBytes + __popc(raw & ((1u << group) - 1)) * (kRawBytes - kCastBytes);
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
          floats.words[value] = One::bits(
              value_of<One>(codes >> 9 * value & 511, four << (15 - value) & kSign, amax, step));
      }
      if (group < groups) store_data(out + group * kWarp, floats);
    }
  }
}

}  // namespace clique
