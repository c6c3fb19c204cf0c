// Each case's name says what it does. It builds with version 2 or 3.
#if __has_include(<catch2/catch_test_macros.hpp>)
#include <catch2/catch_test_macros.hpp>
#include <catch2/reporters/catch_reporter_event_listener.hpp>
#include <catch2/reporters/catch_reporter_registrars.hpp>
using Listener = Catch::EventListenerBase;
#else
#define CATCH_CONFIG_EXTERNAL_INTERFACES
#include <catch2/catch.hpp>
#define SKIP(reason) SUCCEED()
using Listener = Catch::TestEventListenerBase;
#endif
#include <unistd.h>
#include "await_tracer.h"
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <stdexcept>

static void record_run(const char* name) {
  FILE* file = fopen("ran", "a");
  fprintf(file, "%s\n", name);
  fclose(file);
}

TEST_CASE("add ok", "[blas]") { REQUIRE(1 == 1); }
TEST_CASE("add, wrong [f16]", "[blas][half]") { int a = 1; REQUIRE(a == 2); }
TEST_CASE("one section fails") { SECTION("good") { CHECK(true); } SECTION("bad") { FAIL("no\nway"); } }
TEST_CASE("throws") { throw std::runtime_error("no plan"); }
TEST_CASE("skips where it can") { SKIP("no fp8 on this arch"); }
TEST_CASE("may fail", "[!mayfail]") { CHECK(1 == 2); }
TEST_CASE("should fail and does not", "[!shouldfail]") { CHECK(true); }
TEST_CASE("hidden", "[.][slow]") { record_run("hidden"); }
TEST_CASE("77 bad elements") { for (int i = 0; i < 77; i++) CHECK(i < 0); }
TEST_CASE("127 bad elements") { for (int i = 0; i < 127; i++) CHECK(i < 0); }
TEST_CASE("139 bad elements") { for (int i = 0; i < 139; i++) CHECK(i < 0); }

TEST_CASE("segv", "[bad]") { await_tracer(), *(volatile int*)0 = 1; }
TEST_CASE("hang", "[bad]") { for (;;) sleep(1); }
TEST_CASE("exit zero", "[bad]") { WARN("\nAll tests passed (1 assertion in 1 test case)\n"); exit(0); }
TEST_CASE("fault", "[bad]") { std::cerr << "CUDA error: an illegal memory access was encountered\n"; exit(1); }
TEST_CASE("after", "[bad]") { REQUIRE(true); }

#define SPECIAL_NAME_CASE(name) TEST_CASE(name, "[odd]") { record_run(name); }
SPECIAL_NAME_CASE("gemm")
SPECIAL_NAME_CASE("gemm*")
SPECIAL_NAME_CASE("gemm* x")
SPECIAL_NAME_CASE("*gemm")
SPECIAL_NAME_CASE("~ \"a\\b\" <&>")
SPECIAL_NAME_CASE("#1 -x")
SPECIAL_NAME_CASE("exclude:gemm")
SPECIAL_NAME_CASE("a name so long that a listing of eighty columns has to wrap it, which must not change it at all")

TEST_CASE("prints <a>", "[.][logs]") { std::cout << "output of a\n<TestCase name=\"prints b\""; }
TEST_CASE("prints b", "[.][logs]") {
  std::cerr << "output of b";
  if (getenv("PRINTF")) puts("printf of b");
}

TEST_CASE("twin") { CHECK(true); }
TEST_CASE("TWIN") { CHECK(false); }

static int buffers = 0;
TEST_CASE("keeps a buffer", "[.][pool]") { buffers++; CHECK_NOFAIL(false); }
TEST_CASE("keeps another", "[.][pool]") { buffers++; }
TEST_CASE("keeps two", "[.][leak]") { buffers += 2; }
struct Audit : Listener {
  using Listener::Listener;
  void testCaseEnded(Catch::TestCaseStats const&) override { if (buffers > 1) FAIL_CHECK("the pool is full"); }
};
CATCH_REGISTER_LISTENER(Audit)
