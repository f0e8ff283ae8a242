package probes

import (
	"encoding/json"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/version"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// routes are a method, a target and a body.
var routes = []string{
	"GET /health",
	"GET /health?serializable=true",
	"GET /health?serializable=false",
	"GET /health?exclude=NOSPACE",
	"GET /health?exclude=CORRUPT",
	"GET /health?exclude=NOSPACE&exclude=CORRUPT&serializable=true",
	"GET /health?exclude=nospace",
	"GET /health?exclude=",
	"GET /health/",
	"POST /health",

	"GET /livez",
	"GET /livez?verbose",
	"GET /livez?verbose&exclude=serializable_read",
	"GET /livez/serializable_read",
	"GET /livez/serializable_read?verbose=false",
	"GET /livez/linearizable_read",
	"POST /livez",

	"GET /readyz",
	"GET /readyz?verbose",
	"GET /readyz?verbose&exclude=data_corruption",
	"GET /readyz?verbose&exclude=linearizable_read",
	"GET /readyz?exclude=linearizable_read&exclude=data_corruption",
	"GET /readyz?exclude=unknown",
	"GET /readyz/data_corruption",
	"GET /readyz/data_corruption?exclude=data_corruption",
	"GET /readyz/serializable_read?verbose",
	"GET /readyz/linearizable_read",
	"GET /readyz/non_learner",
	"GET /readyz/unknown",
	"DELETE /readyz",

	"GET /version",
	"POST /version",
	"GET /nothing",
	"GET /v2/keys/a",
	`POST /v3alpha/kv/put {"key":"YQ=="}`,

	`POST /v3/kv/put {"key":"Yg=="}`,
	`POST /v3/kv/range {"key":"YQ=="}`,
	`POST /v3beta/kv/range {"key":"YQ==","serializable":true}`,
	`POST /v3/lease/grant {"TTL":600}`,
	`POST /v3/maintenance/alarm {}`,
}

type answer struct {
	Code int
	Body string
}

var (
	// varying is what two calls of one server would not agree on.
	varying = regexp.MustCompile(`"(revision|raft_term|ID)":"-?\d+"`)
	// readFailure is a line whose cause is in etcd's words or the proxy's.
	readFailure = regexp.MustCompile(`(linearizable_read failed): .*`)
)

func ask(addr, route string) answer {
	method, rest, _ := strings.Cut(route, " ")
	target, body, _ := strings.Cut(rest, " ")
	status, text, err := rig.TryFetch(method, "http://"+addr+target, body)
	if err != nil {
		return answer{Body: err.Error()}
	}
	return answer{status, normalized([]byte(text))}
}

// normalized sorts a JSON object's fields, or a page's lines, which etcd gives in any order.
func normalized(text []byte) string {
	var fields map[string]json.RawMessage
	if json.Unmarshal(text, &fields) == nil {
		text, _ = json.Marshal(fields) // It was JSON.
		return varying.ReplaceAllString(string(text), `"$1":0`)
	}
	lines := strings.Split(readFailure.ReplaceAllString(string(text), "$1"), "\n")
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}

// A pair is one member, and a proxy that has no other.
type pair struct {
	t       *testing.T
	cluster *rig.EtcdCluster
	etcd    *rig.Etcd
	proxy   *rig.Proxy
}

func newPair(t *testing.T, members int) pair {
	t.Parallel()
	cluster := rig.Cluster(t, members, rig.EtcdOptions{Flags: []string{"--heartbeat-interval=50", "--election-timeout=500"}})
	etcd := cluster.Members[0]
	_, err := etcd.Client().Put(t.Context(), "a", "1")
	require.NoError(t, err)
	rig.Eventually(t, "etcd to have settled its versions", func() bool {
		body := ask(etcd.Addr, "GET /version").Body
		return !strings.Contains(body, "not_decided") && !strings.Contains(body, "unknown") && !strings.Contains(body, `"3.0.0"`)
	})
	return pair{t, cluster, etcd, rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Cluster: "member_sync off"})}
}

// compare asks everything at once, since some of it takes seconds to fail. It returns the proxy's answers.
func (p pair) compare() map[string]answer {
	want, got := make([]answer, len(routes)), make([]answer, len(routes))
	var asking sync.WaitGroup
	for i, route := range routes {
		asking.Go(func() { want[i] = ask(p.etcd.Addr, route) })
		asking.Go(func() { got[i] = ask(p.proxy.Addr, route) })
	}
	asking.Wait()

	oldest := rig.EtcdBefore(p.t, version.V3_5)
	answers := map[string]answer{}
	for i, route := range routes {
		answers[route] = got[i]
		switch {
		case oldest && (strings.Contains(route, "/readyz") || strings.Contains(route, "/livez")):
			assert.Equal(p.t, http.StatusNotFound, want[i].Code, "only the proxy has %s", route)
		case oldest && strings.Contains(route, "serializable=true") && p.etcd.Metric("etcd_server_has_leader") == 0:
			assert.Equal(p.t, http.StatusOK, got[i].Code, "only the proxy knows the parameter of %s", route)
		case oldest && strings.HasPrefix(want[i].Body, `{"health"`):
			assert.Equal(p.t, want[i].Code, got[i].Code, "only the proxy gives a reason for %s", route)
		default:
			assert.Equal(p.t, want[i], got[i], route)
		}
	}
	return answers
}

func (p pair) alarm(action pb.AlarmRequest_AlarmAction, kind pb.AlarmType) {
	maintenance := pb.NewMaintenanceClient(rig.Conn(p.t, p.etcd.Addr))
	status, err := maintenance.Status(p.t.Context(), &pb.StatusRequest{})
	require.NoError(p.t, err)
	_, err = maintenance.Alarm(p.t.Context(), &pb.AlarmRequest{Action: action, Alarm: kind, MemberID: status.Header.MemberId})
	require.NoError(p.t, err)
}

func (p pair) awaitHealth(says string) {
	for _, addr := range []string{p.etcd.Addr, p.proxy.Addr} {
		rig.Eventually(p.t, "/health to say "+says, func() bool { return strings.Contains(ask(addr, "GET /health").Body, says) })
	}
}

func TestTheRoutesOfAHealthyCluster(t *testing.T) {
	got := newPair(t, 1).compare()
	require.Equal(t, http.StatusOK, got["GET /readyz"].Code)
	require.Equal(t, http.StatusNotFound, got["GET /nothing"].Code)
}

func TestTheRoutesUnderEachAlarm(t *testing.T) {
	t.Parallel()
	for kind, readiness := range map[pb.AlarmType]int{pb.AlarmType_NOSPACE: http.StatusOK, pb.AlarmType_CORRUPT: http.StatusServiceUnavailable} {
		t.Run(kind.String(), func(t *testing.T) {
			p := newPair(t, 1)
			p.alarm(pb.AlarmRequest_ACTIVATE, kind)
			p.awaitHealth(`"false"`)
			got := p.compare()
			require.Equal(t, answer{http.StatusServiceUnavailable, `{"health":"false","reason":"ALARM ` + kind.String() + `"}`}, got["GET /health"])
			require.Equal(t, readiness, got["GET /readyz"].Code)
			require.Equal(t, http.StatusOK, got["GET /livez"].Code)

			p.alarm(pb.AlarmRequest_DEACTIVATE, kind)
			p.awaitHealth(`"true"`)
			p.compare()
		})
	}
}

func TestTheRoutesWithoutAQuorum(t *testing.T) {
	p := newPair(t, 2)
	p.cluster.Members[1].Kill()
	rig.Eventually(t, "etcd and the proxy to miss the leader", func() bool {
		return p.etcd.Metric("etcd_server_has_leader") == 0 && strings.Contains(ask(p.proxy.Addr, "GET /health").Body, "RAFT NO LEADER")
	})
	got := p.compare()
	require.Equal(t, http.StatusServiceUnavailable, got["GET /readyz"].Code)
	require.Equal(t, http.StatusOK, got["GET /health?serializable=true"].Code)
}

func TestWhileEtcdIsDownTheProxyIsAliveAndNotReady(t *testing.T) {
	p := newPair(t, 1)
	p.etcd.Kill()
	rig.Eventually(t, "the proxy to miss etcd", func() bool { return ask(p.proxy.Addr, "GET /readyz/serializable_read").Code != http.StatusOK })
	for _, path := range []string{"/health", "/readyz", "/readyz/linearizable_read", "/readyz/serializable_read"} {
		got := ask(p.proxy.Addr, "GET "+path)
		require.Equal(t, http.StatusServiceUnavailable, got.Code, path)
		require.NotEmpty(t, got.Body, path)
	}
	for _, path := range []string{"/health?serializable=true", "/livez", "/livez/serializable_read"} {
		require.Equal(t, http.StatusOK, ask(p.proxy.Addr, "GET "+path).Code, path)
	}
}
