package dropin

import (
	"encoding/json"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func defragmentations(cluster *rig.EtcdCluster) (counts []float64) {
	for _, m := range cluster.Members {
		if m.Running() {
			counts = append(counts, m.Metric("etcd_disk_backend_defrag_duration_seconds_count"))
		}
	}
	return counts
}

// hashedMembers returns the IDs of those that answer "endpoint hashkv --cluster".
func hashedMembers(t *testing.T, addr string, flags ...string) (ids []uint64) {
	var rows []struct {
		HashKV struct {
			Header struct {
				Member uint64 `json:"member_id"`
			}
		}
	}
	out := run(t, "etcdctl", append([]string{"--endpoints", addr, "endpoint", "hashkv", "--cluster", "-w", "json"}, flags...)...)
	require.NoError(t, json.Unmarshal([]byte(out), &rows), out)
	for _, row := range rows {
		ids = append(ids, row.HashKV.Header.Member)
	}
	return ids
}

func TestMaintenanceOfTheClusterReachesEveryMember(t *testing.T) {
	cluster := newCluster(t, 3)
	balancer := rig.NewLink(t, cluster.Members[0].Addr)
	balancer.Balance(cluster.Endpoints()...)
	direct := rig.StartProxy(t, rig.ProxyOptions{Endpoints: cluster.Endpoints()[:1]})
	proxies := []*rig.Proxy{
		direct,
		rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{balancer.Addr}, Cluster: "member_sync off"}),
		rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{direct.Addr}}),
	}
	members := hashedMembers(t, cluster.Members[0].Addr)
	for i, proxy := range proxies {
		// A call on its own must not spoil the rounds that follow.
		run(t, "etcdctl", "--endpoints", proxy.Addr, "endpoint", "hashkv")
		require.ElementsMatch(t, members, hashedMembers(t, proxy.Addr), "proxy %d", i)

		run(t, "etcdctl", "--endpoints", proxy.Addr, "defrag", "--cluster")
		each := float64(i + 1)
		require.Equal(t, []float64{each, each, each}, defragmentations(cluster), "proxy %d", i)
	}
}

func TestMembersThatAllAdvertiseAnUnevenBalancerGetTheirTurns(t *testing.T) {
	t.Parallel()
	cluster := rig.NewCluster(t, 3, quick)
	own := cluster.Endpoints()
	balancer := rig.NewLink(t, own[0])
	balancer.Balance(own[0], own[0], own[1], own[0], own[1], own[2])
	for _, m := range cluster.Members {
		m.Flags = []string{"--advertise-client-urls=http://" + balancer.Addr}
	}
	cluster.Start()
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{balancer.Addr}})
	for range 3 {
		run(t, "etcdctl", "--endpoints", proxy.Addr, "defrag")
		require.NoError(t, proxy.Reconfigure(proxy.Options), "a reload does not start the round again")
	}
	require.Equal(t, []float64{1, 1, 1}, defragmentations(cluster))
}

func TestADeadMembersTurnFailsWithItsName(t *testing.T) {
	cluster := newCluster(t, 3)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: cluster.Endpoints()})
	cluster.Members[1].Kill()
	cluster.Leader()
	rig.Put(t, rig.Client(t, proxy.Addr), "a", "1")

	out, err := try(t, "etcdctl", "--endpoints", proxy.Addr, "defrag", "--cluster")
	require.Error(t, err)
	require.Contains(t, out, `it is the turn of member "m1"`)
	require.Equal(t, 2, strings.Count(out, "Finished defragmenting"), out)
	require.Equal(t, []float64{1, 1}, defragmentations(cluster))
}

func TestMaintenanceIsDoneAsTheCaller(t *testing.T) {
	cluster := newCluster(t, 3)
	rig.EnableAuth(t, cluster.Client(), "secret")
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: cluster.Endpoints()[:1], Cluster: "username root\npassword secret"})
	_, err := pb.NewMaintenanceClient(rig.Conn(t, proxy.Addr)).Defragment(rig.Bounded(t), &pb.DefragmentRequest{})
	require.ErrorContains(t, err, "user name is empty")
	require.Equal(t, []float64{0, 0, 0}, defragmentations(cluster))

	run(t, "etcdctl", "--endpoints", proxy.Addr, "--user=root:secret", "defrag", "--cluster")
	require.Equal(t, []float64{1, 1, 1}, defragmentations(cluster))
}

func TestTheManualCoversEveryCommandThatTakesTheClusterFlag(t *testing.T) {
	t.Parallel()
	takesIt := regexp.MustCompile(`(?m)^\s+--cluster\b`)
	var found []string
	var visit func(command []string)
	visit = func(command []string) {
		// These are the subcommands that a shell would be offered.
		leaf := true
		for line := range strings.Lines(run(t, "etcdctl", append(append([]string{"__complete"}, command...), "")...)) {
			if name, _, described := strings.Cut(line, "\t"); described && name != "help" && !strings.HasPrefix(name, "-") {
				leaf = false
				visit(append(command[:len(command):len(command)], name))
			}
		}
		if leaf && takesIt.MatchString(run(t, "etcdctl", append(command, "--help")...)) {
			found = append(found, strings.Join(command, " "))
		}
	}
	visit(nil)
	require.Contains(t, found, "endpoint hashkv")
	for _, command := range found {
		require.Contains(t, manual(t, "operations.md"), "`"+command+" --cluster`")
	}
}

type clusterStatus struct {
	Ready, Auth bool
	Version     string
	Alarms      []string
	Members     []struct {
		ID, Name, Reason, Version string
		Healthy, Leader           bool
		DBSize                    int64 `json:"db_size"`
		Alarms                    []string
	}
}

func statusOf(t *testing.T, proxy *rig.Proxy) clusterStatus {
	var report struct{ Clusters map[string]clusterStatus }
	require.NoError(t, json.Unmarshal([]byte(run(t, "caddy", "etcd", "status", "--json", "--address", proxy.Admin)), &report))
	return report.Clusters["default"]
}

func TestStatusShowsEachMember(t *testing.T) {
	cluster := newCluster(t, 3)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: cluster.Endpoints()[:1]})
	own, err := cluster.Client().Status(rig.Bounded(t), cluster.Members[0].Addr)
	require.NoError(t, err)
	rig.Eventually(t, "the proxy to list the members", func() bool { return len(statusOf(t, proxy).Members) == 3 })

	s := statusOf(t, proxy)
	require.Equal(t, own.Version, s.Version)
	require.False(t, s.Auth)
	require.Empty(t, s.Alarms)
	for _, m := range s.Members {
		require.True(t, m.Healthy, m.Reason)
		require.Equal(t, m.Name == cluster.Leader().Name, m.Leader, m.Name)
		require.Equal(t, own.Version, m.Version)
		require.Positive(t, m.DBSize)
	}
	run(t, "caddy", "etcd", "--address", proxy.Admin, "status", "--check")

	alarm := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, Alarm: pb.AlarmType_NOSPACE, MemberID: own.Header.MemberId}
	_, err = pb.NewMaintenanceClient(rig.Conn(t, cluster.Members[0].Addr)).Alarm(rig.Bounded(t), alarm)
	require.NoError(t, err)
	cluster.Members[2].Kill()
	cluster.Leader()
	proxy.WaitReady()
	s = statusOf(t, proxy)
	require.Equal(t, []string{"NOSPACE"}, s.Alarms)
	for _, m := range s.Members {
		require.Equal(t, m.ID == strconv.FormatUint(alarm.MemberID, 16), len(m.Alarms) == 1, m.Name)
	}
	table := run(t, "caddy", "etcd", "status", "--address", proxy.Admin)
	require.Regexp(t, `(?m)^default +m0 .* `+own.Version+` +\d+ KiB \(\d+% used\) +NOSPACE$`, table)
	require.Contains(t, table, "member m2 of default is not healthy: ")

	cluster.Members[1].Kill()
	awaitPage(t, "http://"+proxy.Addr+"/readyz", nil, http.StatusServiceUnavailable, "no leader")
	out, err := try(t, "caddy", "etcd", "status", "--check", "--address", proxy.Admin)
	require.EqualError(t, err, "exit status 1")
	require.Contains(t, out, "default is not ready")
	out, err = try(t, "caddy", "etcd", "status", "--cluster", "other", "--address", proxy.Admin)
	require.Error(t, err)
	require.Contains(t, out, "no etcd cluster named")
}

func TestStatusShowsAuth(t *testing.T) {
	cluster := newCluster(t, 2)
	rig.EnableAuth(t, cluster.Client(), "secret")
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: cluster.Endpoints()[:1], Cluster: "username root\npassword secret"})
	rig.Eventually(t, "the proxy to list the members", func() bool { return len(statusOf(t, proxy).Members) == 2 })
	s := statusOf(t, proxy)
	require.True(t, s.Auth)
	for _, m := range s.Members {
		require.True(t, m.Healthy, m.Reason)
		require.Positive(t, m.DBSize)
	}
}
