//go:build interop

package interop

import (
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestRecipeForPatroni(t *testing.T) {
	r := openRecipe(t, "patroni.md", "ROOT_PASSWORD="+password, "ETCD_PROXY_PASSWORD=proxy-secret", "ETCD_PATRONI_PASSWORD=change-me",
		"PATRONI_SUPERUSER_PASSWORD=superuser-secret", "PATRONI_REPLICATION_PASSWORD=replication-secret", "LANG=C.UTF-8")
	etcd := r.startEtcd(rig.EtcdOptions{Binary: rig.EtcdRelease(t, "3.5")})
	rig.EnableAuth(t, etcd.Client(), password)
	first, second := &database{machine: r.machine("10.0.0.21")}, &database{machine: r.machine("10.0.0.22")}
	first.run(r.next("sh"))

	caddyfile, runCaddy, config, runPatroni := r.next("caddyfile"), r.next("sh"), r.next("yaml"), r.next("sh")
	for _, host := range []*database{first, second} {
		host.save("Caddyfile", caddyfile)
		host.start(runCaddy)
		host.awaitProxy()
	}
	first.startPatroni(config, runPatroni)
	first.awaitRole("primary")
	second.startPatroni(strings.NewReplacer("db1", "db2", first.ip, second.ip).Replace(config), runPatroni)
	second.awaitRole("replica")
	shown := first.run(r.next("sh"))
	require.Regexp(t, `db1 .* Leader`, shown)
	require.Contains(t, shown, "/service/db/leader")

	// The watch is on a member that survives. To move it, the client would log in again, and it gives up
	// if that login is lost in the election.
	leader, survivor := etcd.Leader(), etcd.Follower()
	root := rig.ClientWith(t, clientv3.Config{Endpoints: []string{survivor.Addr}, Username: "root", Password: password})
	leaderKey := root.Watch(rig.Bounded(t), "/service/db/leader", clientv3.WithRev(1), clientv3.WithFilterPut())
	first.run("caddy reload --force")

	// etcd's leader is lost half a TTL after the primary, which on etcd would start the countdown again.
	const ttl = 20 * time.Second
	first.crash()
	crashed := time.Now()
	time.Sleep(ttl / 2)
	leader.Kill()
	deleted := <-leaderKey
	require.NoError(t, deleted.Err())
	require.NotEmpty(t, deleted.Events)
	require.WithinRange(t, time.Now(), crashed.Add(ttl/2), crashed.Add(ttl+ttl/2))
	// Patroni abandons its first lease when it learns the TTL, and that may have run out by now too.
	require.Equal(t, "true\n", first.run("caddy etcd status --json | jq '.clusters.default.leases_revoked >= 1'"))
	second.awaitRole("primary")
}

// A database is a machine with Patroni and PostgreSQL.
type database struct {
	*machine
	patroni *rig.Process
}

// startPatroni runs it as the user postgres, since PostgreSQL refuses to run as root.
func (d *database) startPatroni(config, command string) {
	d.save("patroni.yml", config)
	d.run("chown postgres . && chmod o+x ..")
	d.patroni = d.start(command, "setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups", "--pdeathsig=keep")
	d.t.Cleanup(d.crash)
}

// crash ends Patroni, and then the PostgreSQL that it has started, which would outlive it.
func (d *database) crash() {
	d.patroni.Kill()
	pidFile := filepath.Join(d.dir, "data", "postmaster.pid")
	content, err := os.ReadFile(pidFile)
	if os.IsNotExist(err) {
		return
	}
	require.NoError(d.t, err)
	pid, err := strconv.Atoi(strings.Fields(string(content))[0])
	require.NoError(d.t, err)
	require.NoError(d.t, syscall.Kill(pid, syscall.SIGQUIT))
	rig.Eventually(d.t, "PostgreSQL to exit", func() bool {
		_, err := os.Stat(pidFile)
		return os.IsNotExist(err)
	})
}

// awaitRole waits until Patroni's own check for "primary" or "replica" passes.
func (d *database) awaitRole(role string) {
	url := "http://" + d.addr(d.ip+":8008") + "/" + role
	client := http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}
	require.Eventually(d.t, func() bool {
		resp, err := client.Get(url)
		return err == nil && resp.Body.Close() == nil && resp.StatusCode == http.StatusOK
	}, time.Minute, 200*time.Millisecond, "%s is not the %s", d.ip, role)
}
