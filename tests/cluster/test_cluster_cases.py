"""Entries with `junit=` or `tap` on a cluster."""

from fake_cluster import CLUSTER_OPTIONS, configure_cluster, define_node


def test_cases_that_a_node_reports_become_rows(project):
    configure_cluster(project, only=define_node("0"))
    finished = project.run_list(
        r"""
        [junit=out.xml] xml $ echo '<testsuite><testcase name="a"/></testsuite>' > out.xml
        [tap] stream $ printf '1..2\nok 1 - a\nnot ok 2 - b\n'
        [xfail] stream::b
        """,
        *CLUSTER_OPTIONS,
    )
    assert finished.status == 0
    assert finished.outcomes == dict.fromkeys(["xml", "stream", "xml::a", "stream::a"], "pass") | {"stream::b": "xfail"}
