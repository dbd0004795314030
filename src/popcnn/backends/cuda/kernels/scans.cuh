// Whether JPEGs' scans are whole: valid Huffman codes for exactly the blocks of each restart interval
// (ITU-T T.81, F.2.2). The source before this gives THREADS, LEAST_SHARE and SHARED_BYTES.
//
// A thread block takes a scan, and each thread a share of its bytes. A thread does not know where its
// first code starts, so it guesses, and walks again whenever the thread before it ends in another state.
// A wrong walk soon falls into step with the right one, so a few rounds settle all the threads.

// The place and the length of an image's content, then the `Scan` of graph/images.py.
struct Scan {
  long long content, stop;
  long long start, luma_blocks, unit_blocks, interval_blocks, last_blocks, tables[6];
};

struct Call {
  const unsigned char* batch;  // a `Scan` for each image, then their contents, each in whole words
  unsigned char* damaged;      // on the host; one for each image
};

// Codes count up by length, so those of a length end at a limit. Index 0 is for a length of one bit.
struct Table {
  u32 limits[16];  // as the top of 16 bits
  int places[16];  // of a code's symbol, less the code

  INLINE void read(const unsigned char* content, int at) {
    for (int i = 0, code = 0, place = at + 16; i < 16; ++i, code *= 2) {
      places[i] = place - code;
      code += content[at + i], place += content[at + i];
      limits[i] = code << 15 - i;
    }
  }
};

// Between two bytes.
struct State {
  u32 bits;  // that are still to decode, from the top down
  unsigned char count, block, coefficient;

  INLINE bool differs(State other) const {
    return bits != other.bits || count != other.count || block != other.block || coefficient != other.coefficient;
  }
};

struct Shared {
  Scan scan;
  Table tables[6];  // DC and AC for each component
  State ends[THREADS];
  u32 tails[THREADS];  // blocks since a share's last marker; the top bit says that it has one
  u32 last_busy_round, damaged;
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Walk {
  const Shared& shared;
  const unsigned char* content;
  unsigned long long bits;
  u32 count, block, coefficient;
  u32 blocks = 0;  // since the last marker
  bool has_marker = false, damaged = false;
  u32 missing = 0;  // the blocks that earlier shares must add to its first interval

  INLINE Walk(const Shared& shared, const unsigned char* content, State start, u32 first, u32 stop)
      : shared(shared), content(content), bits((unsigned long long)start.bits << 32), count(start.count),
        block(start.block), coefficient(start.coefficient) {
    bool is_escaped = first < stop && content[first - 1] == 0xFF;  // 0xFF is followed by 0 or by a marker
    // A turn takes one code, so that a warp's lanes stay together.
    for (u32 at = first; at < stop || count >= 32;) {
      if (count < 32) {
        const u32 word = __ldg(reinterpret_cast<const u32*>(content + (at & ~3u))), byte = word >> at % 4 * 8 & 0xFF;
        const bool has_escape = is_escaped || (~word - 0x01010101 & word & 0x80808080);
        if (at % 4 == 0 && at + 4 <= stop && !has_escape) {
          push(__byte_perm(word, 0, 0x0123), 32), at += 4;
        } else {
          if (is_escaped && byte) end_interval(byte == 0xD9 ? shared.scan.last_blocks : shared.scan.interval_blocks);
          else if (byte != 0xFF) push(is_escaped ? 0xFF : byte, 8);
          is_escaped = byte == 0xFF, ++at;
        }
      }
      if (count >= 32 && !decode()) damaged = true, bits <<= 1, --count;
    }
  }

  INLINE State end() const { return {u32(bits >> 32), (unsigned char)count, (unsigned char)block, (unsigned char)coefficient}; }

 private:
  INLINE void push(unsigned long long value, u32 length) { count += length, bits |= value << 64 - count; }

  // Takes a code and the value after it, if the bits hold those.
  INLINE bool decode() {
    const int component = max(int(block) + 1 - int(shared.scan.luma_blocks), 0);
    const Table& table = shared.tables[2 * component + (coefficient > 0)];
    const u32 top = bits >> 48;
    if (top >= table.limits[15]) return false;
    u32 i = 0;
    UNROLL for (u32 step = 8; step; step /= 2) i += top >= table.limits[i + step - 1] ? step : 0;
    const u32 symbol = __ldg(content + (table.places[i] + int(top >> 15 - i))), zeros = symbol / 16, size = symbol % 16;
    if (i + 1 + size > count) return false;
    bits <<= i + 1 + size, count -= i + 1 + size;

    if (coefficient == 0) damaged |= symbol > 11, coefficient = 1;
    else if (symbol == 0) coefficient = 64;
    else coefficient += zeros + 1, damaged |= size ? size > 10 || coefficient > 64 : zeros < 15 || coefficient > 63;
    if (coefficient >= 64) coefficient = 0, ++blocks, block = block + 1 < u32(shared.scan.unit_blocks) ? block + 1 : 0;
    return true;
  }

  // The last byte is filled up with ones, which are no code.
  INLINE void end_interval(u32 wanted) {
    while (decode()) {}
    damaged |= count >= 8 || coefficient || (has_marker && blocks != wanted);
    if (!has_marker) missing = wanted - blocks;
    has_marker = true, bits = count = block = coefficient = blocks = 0;
  }
};

KERNEL(check_scans, THREADS) {
  constexpr u32 HAS_MARKER = 1u << 31;
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Scan& scan = reinterpret_cast<const Scan*>(call.batch)[blockIdx.x];
  const unsigned char* content = call.batch + scan.content;
  const u32 thread = threadIdx.x, share = max(u32(scan.stop) / (4 * THREADS) * 4 + 4, u32(LEAST_SHARE));
  const u32 first = max(thread * share, u32(scan.start)), stop = min((thread + 1) * share, u32(scan.stop));
  if (thread < 6) shared.tables[thread].read(content, scan.tables[thread]);
  if (thread == 0) shared.scan = scan, shared.damaged = 0;

  State start = {};
  bool is_stale = true, damaged;
  u32 missing;
  for (u32 round = 0;; ++round) {
    __syncthreads();
    if (is_stale) {
      const Walk walk(shared, content, start, first, stop);
      shared.ends[thread] = walk.end(), shared.tails[thread] = walk.blocks | walk.has_marker * HAS_MARKER;
      damaged = walk.damaged, missing = walk.missing, shared.last_busy_round = round;
    }
    __syncthreads();
    if (shared.last_busy_round != round) break;
    is_stale = thread && start.differs(shared.ends[thread - 1]);
    if (is_stale) start = shared.ends[thread - 1];
  }

  if (shared.tails[thread] & HAS_MARKER)
    for (u32 other = thread, tail = 0; other && !(tail & HAS_MARKER);)
      tail = shared.tails[--other], missing -= tail & ~HAS_MARKER;
  if (damaged || missing) shared.damaged = 1;
  __syncthreads();
  if (thread == 0) call.damaged[blockIdx.x] = shared.damaged;
}
