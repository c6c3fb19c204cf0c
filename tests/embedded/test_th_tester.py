from th_command import run_lua

PASSING_ASSERTIONS = """
   t:assert(true); t:asserteq(1, 1); t:assertne(1, 2); t:assertlt(1, 2); t:assertgt(2, 1); t:assertle(1, 1)
   t:assertge(1, 1); t:assertalmosteq(1, 1.05, 0.1, 'note'); t:assertalmosteq(1, 1.05, 'note', 0.1)
   t:eq({1, {torch.ones(2)}}, {1, {torch.ones(2)}}); t:ne({1}, {1, 2}); t:assertTableEq({1}, {1.05}, 0.1)
   t:assertTableNe({1}, {2}); t:assertTensorEq(torch.ones(2), torch.ones(2) + 0.05, 0.1)
   t:assertTensorNe(torch.ones(2), torch.zeros(2)); t:eq(torch.IntStorage{1}, torch.IntStorage{1})
   t:assertError(error); t:assertNoError(os.time); t:assertErrorMsg(function() error('x', 0) end, 'x')
   t:assertErrorPattern(function() error('abc') end, 'b.$')
"""
FAILING_ASSERTIONS = """
   local nan = 0 / 0
   t:assert(false); t:asserteq(1, 2); t:assertne(1, 1); t:assertlt(1, 1); t:assertgt(1, 1); t:assertle(nan, 1)
   t:assertge(nan, 1); t:assertalmosteq(nan, 1, math.huge); t:eq(nan, 1, math.huge); t:eq({1}, {1, 2}); t:eq(1, '1')
   t:ne({1}, {1}); t:assertTableEq({{nan}}, {{1}}, 9); t:eq(torch.ones(1, 2), torch.ones(2))
   t:assertTensorEq(torch.Tensor{nan, 1}, torch.ones(2), 9); t:assertTensorEq(torch.ones(2), torch.Tensor{1, nan}, 9)
   t:assertTensorEq(torch.ones(2), torch.ones(2):float()); t:assertTensorEq(torch.ones(2), torch.ones(3))
   t:assertTensorEq(torch.ByteTensor{0}, torch.ByteTensor{255}, 1)
   t:assertTensorEq(torch.LongTensor{2 ^ 60}, torch.LongTensor{2 ^ 60} + 1)
   t:assertTensorEq(torch.CudaHalfTensor{1}, torch.CudaHalfTensor{2}); t:assertTensorNe(torch.ones(2), torch.ones(2))
   t:assertError(os.time); t:assertNoError(error); t:assertErrorPattern(function() error('abc', 0) end, 'z')
"""


def run_suite(test_definitions, driver_code):
    """Define `test_definitions` in `suite`, add it to the tester `t`, and return the output of `driver_code`."""
    return run_lua(f"""
        t, suite = torch.Tester(), torch.TestSuite()
        {test_definitions}
        t:add(suite)
        {driver_code}
    """)


def test_assertions_pass_when_true_and_fail_when_false():
    output = run_suite(
        f"function suite.holds() {PASSING_ASSERTIONS} end function suite.fails() {FAILING_ASSERTIONS} end",
        """try(t.run, t)
           print(t.assertionPass.holds, t.assertionFail.holds, t.assertionPass.fails, t.assertionFail.fails)
           print(t.countasserts, #t.errors)""",
    )
    pass_count = PASSING_ASSERTIONS.count("t:")
    fail_count = FAILING_ASSERTIONS.count("t:")
    expected_counts = f"{pass_count} 0 0 {fail_count} {pass_count + fail_count} {fail_count}"
    assert output.endswith(f"An error was found while running tests! {expected_counts}")


def test_kernel_error_is_reported_at_the_calling_line():
    output = run_suite(
        "function suite.raises() torch.ones(3):add(torch.ones(4)) end",
        "pcall(t.run, t); print('=>', t.testError.raises, t.errors[1]:match('failed\\n.-:(%d+): inconsistent'))",
    )
    assert output.endswith("=> 1 3")


def test_skip_ends_the_test_and_keeps_earlier_failures():
    output = run_suite(
        """function suite.skips() t:assertError(function() t:skip('no GPU') end); t:assert(false) end
           function suite.failsFirst() t:assert(false); t:skip('late') end
           function suite.off() t:assert(false) end""",
        """t:disable('off'); t:run{'^skips$', '^off$'}
           print('=>', t.skipped.skips, t.countasserts, t.disabledTests.off)
           try(t.run, t, 'failsFirst')""",
    )
    assert "=> no GPU 0 true" in output
    assert output.endswith("An error was found while running tests!")


def test_run_selects_by_pattern_and_calls_fixtures_for_each_test():
    output = run_suite(
        """log = {}
           function suite._setUp(name) table.insert(log, '<' .. name) end
           function suite._tearDown() table.insert(log, '>') end
           function suite.add() end function suite.addmm() end function suite.mul() end""",
        """t:run('add'); print('=>', table.concat(log)); try(t.run, t, 'div')
           try(function() suite.add = print end)""",
    )
    assert "=> <add><addmm>" in output
    assert "Couldn't find test 'div'" in output
    assert output.endswith("Test add is already defined.")


def test_tester_run_can_be_replaced_by_assignment():
    output = run_suite("function suite.only() end", "function torch.Tester:run() print((next(self.tests))) end t:run()")
    assert output == "only"
