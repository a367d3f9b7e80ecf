#include <numeric>
#include <set>
#include <thread>

#include "backend/cuda/emulator/memory.h"
#include "backend/cuda/small_kernels.h"

// What the emulator must notice: each of these is a way to write a kernel that is right only by luck.
namespace dunlin::cuda {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using Emulator = SmallKernels;

constexpr uint32_t kPoisonWord = emulator::kPoison * 0x10001;
constexpr uint32_t kOnes = 0x3F803F80;  // in BF16

TEST_F(Emulator, PoisonsFreshMemory) {
  const auto pool = global<float>(size_t{5} << 28);
  EXPECT_TRUE(std::isnan(pool.front()) && std::isnan(pool[pool.size() / 3]) && std::isnan(pool.back()));
  std::vector<uint32_t> seen;
  run({{3}, 1, 64}, [&] { seen.push_back(std::exchange(shared_memory<uint32_t>()[15], 0)); });
  EXPECT_THAT(seen, ElementsAre(kPoisonWord, kPoisonWord, kPoisonWord));
}

TEST_F(Emulator, KeepsDeviceMemoryFromTheHost) {
  const auto memory = allocate_on_device(sizeof(int));
  volatile int* place = static_cast<int*>(memory.get());
  run({{}, 1}, [place] { *place = 1; });
  EXPECT_DEATH(*place = 2, "");
}

TEST_F(Emulator, RunsEachThreadOnceInAnOrderThatTheSeedPicks) {
  const auto order = [](uint64_t seed) {
    emulator::emulate({.seed = seed});
    std::vector<int> threads;
    run({{2, 3, 2}, 96}, [&] {
      const Grid block = block_index();
      threads.push_back((block.x + 2 * block.y + 6 * block.z) * block_threads() + thread_index());
    });
    return threads;
  };
  std::set<int> first_blocks, first_warps;
  for (int seed = 0; seed < 20; ++seed) {
    const std::vector<int> threads = order(seed);
    EXPECT_EQ(threads.size(), 12 * 96);
    EXPECT_EQ(std::set(threads.begin(), threads.end()).size(), 12 * 96);
    first_blocks.insert(threads[0] / 96);
    first_warps.insert(threads[0] % 96 / kWarpSize);
  }
  EXPECT_GT(first_blocks.size(), 2);
  EXPECT_EQ(first_warps.size(), 3);
  EXPECT_EQ(order(1), order(1));
}

TEST_F(Emulator, ComputesWarpWideResults) {
  run({{}, 64}, [] {
    const int lane = thread_index() % kWarpSize;
    EXPECT_EQ(shuffle(thread_index(), 37), thread_index() - lane + 5);
    EXPECT_EQ(shuffle_xor(0.5F * lane, 6), 0.5F * (lane ^ 6));
    EXPECT_EQ(shuffle_up(uint64_t{1} << (lane + 20), 3), uint64_t{1} << ((lane < 3 ? lane : lane - 3) + 20));
    EXPECT_EQ(ballot(lane % 4 == 1), 0x22222222);
    EXPECT_EQ(lanes_with_same(lane / 8), 0xFFU << lane / 8 * 8);
    EXPECT_EQ(warp_max(lane + 3), 34);
    EXPECT_EQ(warp_min(lane + 3), 3);
    EXPECT_EQ(warp_sum(-lane), -496);
    EXPECT_TRUE(sync_block_any(thread_index() == 40));
    EXPECT_FALSE(sync_block_any(false));
  });
}

TEST_F(Emulator, ShowsAMissingBarrier) {
  const auto stale_reads = [](void (*barrier)()) {
    int stale = 0;
    run({{}, 96, 512}, [&] {
      if (thread_index() >= 64) return;
      shared_memory<int>()[thread_index()] = 1;
      barrier();
      stale += static_cast<int>(shared_memory<int>()[63 - thread_index()] != 1);
    });
    return stale;
  };
  EXPECT_EQ(stale_reads([] { sync_block(); }), 0);
  EXPECT_EQ(stale_reads([] { sync_threads(3, 64); }), 0);
  EXPECT_EQ(stale_reads([] { sync_warp(); }), 32);
  EXPECT_GT(stale_reads([] { arrive_threads(3, 64); }), 0);
}

TEST_F(Emulator, DeliversACopyOnlyAtItsWait) {
  const auto source = global<uint4>(1);
  source[0].x = 7;
  std::vector<uint32_t> seen;
  run({{}, 1, 48}, [&] {
    auto* shared = shared_memory<uint4>();
    const auto look = [&] { seen.insert(seen.end(), {shared[0].x, shared[1].x, shared[2].x}); };
    shared[0].x = 1;
    copy_async(shared, source.data());
    commit_copies();
    copy_async(shared + 1, nullptr, false);
    commit_copies();
    copy_async(shared + 2, source.data());
    look();
    wait_for_copies<1>();
    look();
    wait_for_copies<0>();
    look();
  });
  constexpr uint32_t kP = kPoisonWord;
  EXPECT_THAT(seen, ElementsAre(kP, kP, kP, 7, kP, kP, 7, 0, kP));
}

TEST_F(Emulator, DeliversCopiesAtTheEndOfTheirPhase) {
  struct Shared {
    uint4 bulk[2], piece;
    Barrier full, empty;
  };
  const auto source = global<uint4>(8);
  for (uint32_t i = 0; i < source.size(); ++i) source[i].x = i;
  std::vector<uint32_t> seen;
  run({{}, 64, sizeof(Shared)}, [&] {
    Shared& shared = *shared_memory<Shared>();
    if (thread_index() == 0) {
      init_barrier(shared.full, 2);
      init_barrier(shared.empty, 1);
    }
    sync_block();
    for (int round = 0; round < 3 && thread_index() == 0; ++round) {
      wait_for_phase(shared.empty, (round + 1) % 2);
      copy_async(&shared.piece, &source[7 - round]);
      arrive_after_copies(shared.full);
      arrive_expecting(shared.full, 32);
      copy_bulk(shared.bulk, &source[round], 16, shared.full, Reuse::kOnce);
      EXPECT_EQ(shared.bulk[0].x, kPoisonWord);
      EXPECT_EQ(shared.piece.x, kPoisonWord);
      copy_bulk(shared.bulk + 1, &source[round + 1], 16, shared.full, Reuse::kOnce);
    }
    for (int round = 0; round < 3 && thread_index() == 32; ++round) {
      wait_for_phase(shared.full, round % 2);
      seen.insert(seen.end(), {shared.bulk[0].x, shared.bulk[1].x, shared.piece.x});
      arrive(shared.empty);
    }
  });
  EXPECT_THAT(seen, ElementsAre(0, 1, 7, 1, 2, 6, 2, 3, 5));
}

TEST_F(Emulator, RunsWgmmaOnlyAtItsWait) {
  const auto product = [](void (*meanwhile)(Fragment& a, Sums& c)) {
    float result = 0;
    run({{}, kWarpgroupSize, 2048}, [&] {
      std::fill_n(shared_memory<uint32_t>() + ptrdiff_t{4} * thread_index(), 4, kOnes);
      fence_async_proxy();
      sync_block();
      Fragment a{kOnes, kOnes, kOnes, kOnes};
      Sums c[2] = {{3}};
      begin_wgmma();
      wgmma<16>(c, a, swizzled_tile(shared_memory<void>()));
      commit_wgmma();
      sync_block();
      meanwhile(a, c[0]);
      wait_for_wgmma<0>();
      if (thread_index() == 0) result = c[0][0];
    });
    return result;
  };
  EXPECT_EQ(product([](Fragment&, Sums& c) { EXPECT_EQ(c[0], 3); }), 19);
  EXPECT_TRUE(std::isnan(product([](Fragment&, Sums&) { *shared_memory<uint32_t>() = 0; })));
  EXPECT_THAT(failure_of([&] { product([](Fragment& a, Sums&) { a[2] = 0; }); }), HasSubstr("A's registers changed"));
}

TEST_F(Emulator, WantsAFenceBetweenStoresAndWgmma) {
  const auto failure_with_fences = [](int fences) {
    return failure_of({{}, kWarpgroupSize, 2048}, [fences] {
      for (int round = 0; round < 2; ++round) {
        sync_block();
        shared_memory<uint32_t>()[thread_index()] = kOnes + round;
        if (round < fences) fence_async_proxy();
        sync_block();
        Sums c[2];
        begin_wgmma();
        wgmma<16>(c, Fragment{}, swizzled_tile(shared_memory<void>()), false);
        commit_wgmma();
        wait_for_wgmma<0>();
      }
    });
  };
  EXPECT_THAT(failure_with_fences(0), HasSubstr("no fence_async_proxy()"));
  EXPECT_THAT(failure_with_fences(1), HasSubstr("no fence_async_proxy()"));
  EXPECT_EQ(failure_with_fences(2), "");
}

void stuck_kernel(int /*unused*/) {
  wait_for_earlier_kernels();
  sync_threads(1 + thread_index() / kWarpSize, 64);
}

TEST_F(Emulator, NamesTheKernelOfADeadlock) {
  Stream stream;
  launch(stream, stuck_kernel, {{}, 64}, 0);
  EXPECT_THAT(failure_of([&] { stream.wait(); }),
              AllOf(HasSubstr("stuck_kernel"), HasSubstr("deadlocked"), HasSubstr("wait at emulator_test.cc:")));
}

TEST_F(Emulator, ReportsAWarpThatIsNotTogether) {
  EXPECT_THAT(failure_of({{}, 32}, [] { return thread_index() < 8 ? 0 : shuffle(1, 0); }),
              HasSubstr("missing lanes 0x000000ff"));
  const auto diverge = [] {
    if (thread_index() < 8) return shuffle(1, 0);
    return shuffle(2, 0);
  };
  EXPECT_THAT(failure_of({{}, 32}, diverge), HasSubstr("different warp-wide call"));
}

TEST_F(Emulator, ReportsBadAddresses) {
  const auto bytes = global<uint8_t>(40);
  const auto copying = [&](int to, int from) {
    return failure_of({{}, 1, 64}, [&] { copy_async(shared_memory<uint8_t>() + to, bytes.data() + from); });
  };
  EXPECT_EQ(copying(48, 16), "");
  EXPECT_THAT(copying(8, 0), HasSubstr("not aligned"));
  EXPECT_THAT(copying(0, 8), HasSubstr("not aligned"));
  EXPECT_THAT(copying(64, 0), HasSubstr("outside the 64 bytes of shared memory"));
  EXPECT_THAT(copying(0, 32), HasSubstr("outside every allocation"));
  EXPECT_THAT(failure_of({{}, 32, 64}, [] { load_matrices(shared_memory<uint16_t>() + 4); }), HasSubstr("not aligned"));
  EXPECT_THAT(failure_of({{}, 1, 8}, [] { arrive(*shared_memory<Barrier>()); }), HasSubstr("not initialised"));
}

TEST_F(Emulator, KeepsEachChipsLimits) {
  for (const auto& [architecture, kibibytes] : {std::pair{80, 163}, {89, 99}, {90, 227}, {103, 227}, {120, 99}}) {
    emulator::emulate({.architecture = architecture});
    EXPECT_EQ(failure_of({{1, 2}, 1024, kibibytes * 1024}, [] {}), "");
    EXPECT_THAT(failure_of({{}, 32, kibibytes * 1024 + 1}, [] {}), HasSubstr("bytes of shared memory"));
    EXPECT_EQ(failure_of({{}, 128}, [] { begin_wgmma(); }).empty(), architecture == 90);
    const auto expect_bytes = [] {
      init_barrier(*shared_memory<Barrier>(), 1);
      arrive_expecting(*shared_memory<Barrier>(), 0);
    };
    EXPECT_EQ(failure_of({{}, 1, 8}, expect_bytes).empty(), architecture >= 90);
  }
  EXPECT_THAT(failure_of({{}, 1025}, [] {}), HasSubstr("1025 threads"));
  EXPECT_THAT(failure_of({{0}, 32}, [] {}), HasSubstr("a grid of"));
  EXPECT_THAT(failure_of({{1, 65536}, 32}, [] {}), HasSubstr("a grid of"));
  emulator::emulate({.memory_bytes = 1000});
  const auto held = allocate_on_device(600);
  EXPECT_EQ(free_device_bytes(), 400);
  EXPECT_THAT(failure_of([] { allocate_on_device(401); }), HasSubstr("out of memory"));
}

TEST_F(Emulator, StartsKernelsEarly) {
  const auto early_reads = [](int architecture, bool separated) {
    emulator::emulate({.architecture = architecture});
    int ended = 0;
    std::vector<int> seen;
    Stream stream;
    for (int i = 0; i < 3; ++i) {
      if (separated) stream.separate();
      queue(stream, {{}, 1}, [&, i] {
        let_next_kernel_start();
        seen.push_back(ended);
        wait_for_earlier_kernels();
        EXPECT_EQ(ended++, i);
      });
    }
    stream.wait();
    return seen;
  };
  EXPECT_THAT(early_reads(90, false), ElementsAre(0, 0, 0));
  EXPECT_THAT(early_reads(90, true), ElementsAre(0, 1, 2));
  EXPECT_THAT(early_reads(80, false), ElementsAre(0, 1, 2));

  Stream stream;
  queue(stream, {{}, 1}, [] {});
  EXPECT_THAT(failure_of([&] { stream.wait(); }), HasSubstr("without wait_for_earlier_kernels"));
}

TEST_F(Emulator, ShowsAnArrivalThatComesBeforeItsResults) {
  const auto arrivals = global<int>(1);
  arrivals[0] = 0;
  int results = 0;
  int seen_by_last = 0;
  run({{3}, 1}, [&] {
    const bool is_last = atomic_add(arrivals.data(), 1) == 2;
    ++results;
    if (is_last) seen_by_last = results;
  });
  EXPECT_EQ(results, 3);
  EXPECT_EQ(seen_by_last, 2);
}

TEST_F(Emulator, RunsAStreamNoFurtherThanItsWait) {
  const auto device = global<int>(3);
  const auto pinned = std::static_pointer_cast<int>(allocate_pinned(sizeof(int)));
  Stream stream;
  Event first_copied;
  int ordinary = *pinned = 1;
  stream.copy(&device[0], pinned.get(), sizeof(int));
  stream.mark(first_copied);
  stream.copy(&device[1], pinned.get(), sizeof(int));
  stream.copy(&device[2], &ordinary, sizeof(int));
  ordinary = *pinned = 2;
  first_copied.wait();
  *pinned = 3;
  std::array<int, 3> copied{};
  stream.copy(copied.data(), device.data(), sizeof(copied));
  EXPECT_THAT(copied, ElementsAre(2, 3, 1));
  EXPECT_THAT(failure_of([&] { stream.fill(device.data(), 0, 13); }), HasSubstr("leave their allocation"));
}

TEST_F(Emulator, ReplaysWhatAGraphCaptured) {
  int total = 0;
  int term = 5;
  Stream stream;
  const Graph graph = stream.capture([&] {
    queue(stream, {{}, 1}, [&total, term] {
      wait_for_earlier_kernels();
      total += term;
    });
  });
  stream.wait();
  EXPECT_EQ(total, 0);
  term = 100;
  stream.replay(graph);
  stream.replay(graph);
  EXPECT_THAT(failure_of([&] { stream.capture([&] { stream.wait(); }); }), HasSubstr("capturing"));
  EXPECT_THAT(failure_of([&] { stream.capture([] { allocate_on_device(1); }); }), HasSubstr("capturing"));
  stream.wait();
  EXPECT_EQ(total, 10);
}

TEST_F(Emulator, ServesSeveralHostThreads) {
  std::array<int, 3> totals{};
  {
    std::vector<std::jthread> threads;
    threads.reserve(totals.size());
    for (int& total : totals) {
      threads.emplace_back([&total] {
        for (int i = 0; i < 50; ++i) run({{2}, 64}, [&total] { atomic_add(&total, warp_sum(1)); });
      });
    }
  }
  EXPECT_THAT(totals, Each(50 * 2 * 64 * 32));
}

}  // namespace
}  // namespace dunlin::cuda
