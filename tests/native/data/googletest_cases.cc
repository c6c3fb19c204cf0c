// Each case's name says what it does. MODE changes how the whole program behaves.
#include <gtest/gtest.h>
#include <sys/stat.h>
#include <unistd.h>
#include "await_tracer.h"
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

static bool is_mode(const char* name) { return getenv("MODE") && !strcmp(getenv("MODE"), name); }

static void record_run(const char* name) {
  FILE* file = fopen("ran", "a");
  fprintf(file, "%s\n", name);
  fclose(file);
}

static void write_through_null() { await_tracer(), *(volatile int*)0 = 1; }

TEST(Gemm, Ok) { record_run("Ok"); RecordProperty("ulps", 3); EXPECT_NE(access("broken", F_OK), 0); }
TEST(Gemm, WrongF16) { EXPECT_NEAR(1.0, 1.5, 1e-3) << "max abs err \xff\x01"; }
TEST(Gemm, Skipped) { GTEST_SKIP() << "no fp8 on this arch"; }
TEST(Gemm, DISABLED_Old) { FAIL(); }
TEST(Gemm, Throws) { throw std::runtime_error("no plan"); }
TEST(Gemm, ClaimsToFail) { puts("a.cc:1: Failure\n[  FAILED  ] Gemm.ClaimsToFail\n[ RUN      ] Gemm.Ok"); }

TEST(Bad, Segv) { record_run("Segv"), write_through_null(); }
TEST(Bad, SegvInThread) { await_tracer(), std::thread(write_through_null).join(); }
TEST(Bad, Hang) { for (;;) sleep(1); }
TEST(Bad, ExitZero) { puts("[       OK ] Bad.ExitZero (0 ms)\n[  PASSED  ] 1 test."), exit(0); }
TEST(Bad, Fault) { FAIL() << "hipErrorIllegalAddress: an illegal memory access was encountered"; }
TEST(Bad, After) { SUCCEED(); }

class P : public testing::TestWithParam<int> {};
TEST_P(P, Size) { EXPECT_NE(GetParam(), 3); }
INSTANTIATE_TEST_SUITE_P(quick, P, testing::Values(1, 2, 3));

template <class T> class Ty : public testing::Test {};
using Types = testing::Types<float, double>;
TYPED_TEST_SUITE(Ty, Types);
TYPED_TEST(Ty, Axpy) { SUCCEED(); }

TEST(FooDeathTest, Dies) { EXPECT_DEATH(abort(), ""); }
TEST(FooDeathTest, DiesAfresh) {
  testing::FLAGS_gtest_death_test_style = "threadsafe";
  EXPECT_DEATH(abort(), "");
}

struct NoDev : testing::Test { static void SetUpTestSuite() { FAIL() << "device init failed"; } };
TEST_F(NoDev, A) { SUCCEED(); }

struct Leaky : testing::Test {
  static bool leaked;
  static void TearDownTestSuite() { EXPECT_FALSE(leaked) << "a buffer is still held"; }
};
bool Leaky::leaked = false;
TEST_F(Leaky, Frees) {}
TEST_F(Leaky, Leaks) { leaked = true; }

static bool is_batch() { return testing::UnitTest::GetInstance()->test_to_run_count() > 1; }
TEST(Once, A) {
  if (is_mode("faults-once") && !mkdir("faulted", 0700)) FAIL() << "an illegal memory access was encountered";
  if (is_mode("fails-once") && !mkdir("failed", 0700)) FAIL();
  if (is_mode("batch-status") || is_mode("batch-crash")) ASSERT_FALSE(is_batch());
}
TEST(Once, B) {
  if (is_mode("once") && !mkdir("crashed", 0700)) abort();
  EXPECT_FALSE(is_mode("races") || is_mode("leaks") || is_mode("own-status"));
  if (is_mode("own-status")) atexit([] { _exit(3); });
  if (is_mode("batch-status") && !mkdir("checked", 0700)) atexit([] { _exit(66); });
}
TEST(Once, C) {
  if (is_mode("fails-once")) ADD_FAILURE();
  if (is_mode("batch-crash")) abort();
  if (is_mode("races")) atexit([] { _exit(66); });
  if (is_mode("leaks")) atexit([] { fputs("ERROR: 1 leaked mock object found at program exit.\n", stderr), _exit(1); });
}

TEST(Slow, A) { usleep(is_mode("slow") * 400000); }
TEST(Slow, B) { usleep(is_mode("slow") * 400000); }
TEST(Slow, C) { usleep(is_mode("slow") * 400000); }

// Each case prints its name. Logs.C also prints the value of FAULT.
struct Logs : testing::Test {
  static void SetUpTestSuite() { puts("suite set-up"); }
  static void TearDownTestSuite() { EXPECT_FALSE(is_mode("tear-down-then-crash")) << "a buffer is still held"; }
  void TearDown() override {
    if (getenv("FAULT")) record_run(testing::UnitTest::GetInstance()->current_test_info()->name());
  }
};
static void report_fallback() {
  static bool has_reported = false;
  if (getenv("FALLBACK") && !(has_reported && is_mode("warns-once"))) puts(getenv("FALLBACK"));
  has_reported = true;
}
TEST_F(Logs, A) { printf("output of A%s", is_mode("forges") ? "\n[ RUN      ] Logs.D\n" : ""); }
TEST_F(Logs, B) {
  for (int i = 0; is_mode("verbose") && i < 30000; i++) puts(std::string(99, '.').c_str());
  report_fallback();
  puts("output of B"), usleep(50000);
}
TEST_F(Logs, C) {
  printf("output of C\n%s\n", getenv("FAULT") ? getenv("FAULT") : "");
  EXPECT_FALSE(is_mode("fails"));
}
TEST_F(Logs, D) { puts("output of D"), report_fallback(); }
TEST(AfterLogs, A) { if (is_mode("tear-down-then-crash") || is_mode("verbose")) write_through_null(); }

static bool polluted = false;
TEST(Order, Pollutes) { polluted = is_mode("pollute"); }
TEST(Order, Affected) { EXPECT_FALSE(polluted); }

TEST(Seed, Even) { EXPECT_FALSE(is_mode("seed") && testing::UnitTest::GetInstance()->random_seed() % 2); }

struct RecordingTest : testing::Test {
  void TestBody() override { record_run(testing::UnitTest::GetInstance()->current_test_info()->name()); }
};

struct GlobalEnvironment : testing::Environment {
  void SetUp() override {
    if (is_mode("falls-back")) puts("No GPU found, falling back to CPU");
    if (is_mode("skip-all")) GTEST_SKIP() << "no GPU here";
    if (is_mode("fail-all")) FAIL() << "no driver";
  }
  void TearDown() override {
    if (is_mode("exits-early")) exit(0);
    if (is_mode("pool-limit")) EXPECT_LT(testing::UnitTest::GetInstance()->test_to_run_count(), 3) << "the pool is full";
  }
};

static void register_case(const char* suite, const std::string& name) {
  testing::RegisterTest(suite, name.c_str(), nullptr, nullptr, __FILE__, __LINE__, []() -> RecordingTest* { return new RecordingTest; });
}

int main(int argc, char** argv) {
  if (is_mode("dies-at-start")) abort();
  if (is_mode("ignores-argv")) testing::InitGoogleTest();
  testing::InitGoogleTest(&argc, argv);
  for (const char* name : {"a-b", "a_b", "a*", "ab", "a::b", "a, [b]"}) register_case("Odd", name);
  for (int i = 0; is_mode("many") && i < 600; i++) register_case("Many", std::string(300, 'x') + std::to_string(i));
  testing::AddGlobalTestEnvironment(new GlobalEnvironment);
  int status = RUN_ALL_TESTS();
  return is_mode("status") ? 23 : is_mode("always-zero") ? 0 : status;
}
