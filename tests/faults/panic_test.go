package faults

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A tripwire is a function that can be made to panic.
type tripwire struct {
	file, function string
	// endsWatch and endsKeepAlive say which open streams the panic must end.
	endsWatch, endsKeepAlive bool
	// stopsCalls is whether it leaves no way to etcd.
	stopsCalls bool
	// lasts is whether it ends something that its cluster needs, and that nothing replaces.
	lasts bool
}

var tripwires = map[string]tripwire{
	"a writer":                {file: "watchproxy/internal/wire/writer.go", function: "Write", endsWatch: true},
	"the hub, in a fan-out":   {file: "watchproxy/internal/hub/deliver.go", function: "deliver", endsWatch: true, lasts: true},
	"the hub, in a create":    {file: "watchproxy/internal/hub/watch.go", function: "create", endsWatch: true, lasts: true},
	"the hub, catching up":    {file: "watchproxy/internal/hub/ride.go", function: "readPage", endsWatch: true, lasts: true},
	"the mirror":              {file: "internal/mirror/session.go", function: "checkHead", endsWatch: true, lasts: true},
	"a keep-alive's reader":   {file: "lease/keepalive.go", function: "renew", endsKeepAlive: true},
	"a keep-alive's sender":   {file: "lease/worker.go", function: "next", endsKeepAlive: true},
	"a keep-alive's receiver": {file: "lease/worker.go", function: "reply", endsKeepAlive: true},
	"a strict confirmation":   {file: "lease/keeper.go", function: "tryConfirm", endsKeepAlive: true},
	"the keeper of leases":    {file: "lease/deadlines.go", function: "overdue", lasts: true},
	"a probe":                 {file: "internal/upstream/probe.go", function: "probe"},
	"the choice of member":    {file: "internal/upstream/choice.go", function: "choosePrimary", endsWatch: true, endsKeepAlive: true, stopsCalls: true, lasts: true},
}

// loopTripwires are in the loops of optional features, which reach them unasked.
var loopTripwires = map[string]tripwire{
	"a standby":          {file: "caddymodule/internal/hosted/standby/node.go", function: "step"},
	"an embedded member": {file: "caddymodule/internal/hosted/member/embedded.go", function: "updatePeerURL"},
	"a group's entry":    {file: "caddymodule/internal/group/group.go", function: "stayListed"},
	"a group's list":     {file: "caddymodule/internal/group/group.go", function: "apply"},
	"a registry":         {file: "caddymodule/internal/backends/backends.go", function: "apply"},
	"the console's gate": {file: "caddymodule/internal/web/console/gate.go", function: "run"},
	"the lease sweeper":  {file: "lease/sweep.go", function: "sweep"},
}

// verifierSource is another module's TLS callback, which always panics.
const verifierSource = `package main

import (
	"crypto/x509"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
)

type verifier struct{}

func init() { caddy.RegisterModule(verifier{}) }

func (verifier) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "tls.client_auth.verifier.faulty", New: func() caddy.Module { return new(verifier) }}
}

func (verifier) UnmarshalCaddyfile(*caddyfile.Dispenser) error { return nil }

func (verifier) VerifyClientCertificate([][]byte, [][]*x509.Certificate) error { panic("tripped a verifier") }
`

// tripSource panics once, when a file of the tripwire's name appears.
const tripSource = `package %s

import "os"

func tripIfAsked(name string) {
	if os.Remove(os.Getenv("TRIPWIRES")+"/"+name) == nil {
		panic("tripped " + name)
	}
}
`

// buildWithTripwires returns a Caddy in which each tripwire first calls tripIfAsked. The
// product itself has no such hooks.
func buildWithTripwires(t *testing.T) string {
	rig.Slow(t)
	root, dir := rig.Root(t), t.TempDir()
	sources := map[string]string{filepath.Join(root, "xcaddy", "verifier.go"): verifierSource}
	all := maps.Clone(tripwires)
	maps.Copy(all, loopTripwires)
	for name, wire := range all {
		path := filepath.Join(root, wire.file)
		if sources[path] == "" {
			text, err := os.ReadFile(path)
			require.NoError(t, err)
			sources[path] = string(text)
		}
		opening := regexp.MustCompile(`(?m)^func (\(.*?\) )?` + wire.function + `\(.*\{$`)
		require.Len(t, opening.FindAllString(sources[path], -1), 1, name)
		sources[path] = opening.ReplaceAllString(sources[path], fmt.Sprintf("$0 tripIfAsked(%q)", name))
		sources[filepath.Join(filepath.Dir(path), "trip.go")] = fmt.Sprintf(tripSource, filepath.Base(filepath.Dir(path)))
	}
	var overlay struct{ Replace map[string]string }
	overlay.Replace = map[string]string{}
	for path, text := range sources {
		overlay.Replace[path] = filepath.Join(dir, fmt.Sprint(len(overlay.Replace), ".go"))
		require.NoError(t, os.WriteFile(overlay.Replace[path], []byte(text), 0o600))
	}
	text, err := json.Marshal(overlay)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "overlay.json"), text, 0o600))

	binary := filepath.Join(dir, "caddy")
	build := exec.CommandContext(t.Context(), "go", "build", "-overlay", filepath.Join(dir, "overlay.json"), "-ldflags=-s -w", "-o", binary, "./xcaddy")
	build.Dir = root
	out, err := build.CombinedOutput()
	require.NoError(t, err, "%s", out)
	return binary
}

func TestAPanicEndsOnlyWhatDependedOnIt(t *testing.T) {
	t.Parallel()
	binary := buildWithTripwires(t)
	t.Run("another module's TLS callback", func(t *testing.T) { tripVerifier(t, binary) })
	t.Run("one of two clusters", func(t *testing.T) { tripOneCluster(t, binary) })
	for name := range loopTripwires {
		t.Run("the loop of "+name, func(t *testing.T) { tripLoop(t, binary, name) })
	}
	for name, wire := range tripwires {
		t.Run(name, func(t *testing.T) {
			site, dir := rig.Addr(t), t.TempDir()
			proxy, direct := proxied(t, rig.ProxyOptions{
				Binary: binary, Cluster: "leases strict", Sites: siteSaying(site, "up"), Env: []string{"TRIPWIRES=" + dir},
			})
			conn, through := rig.Conn(t, proxy.Addr), rig.Client(t, proxy.Addr)
			f, lease := follow(t, proxy.Addr), grant(t, through)
			keepAlives, err := pb.NewLeaseClient(conn).LeaseKeepAlive(rig.Bounded(t))
			require.NoError(t, err)
			renew := func() error {
				_ = keepAlives.Send(&pb.LeaseKeepAliveRequest{ID: lease}) // Recv has the reason.
				_, err := keepAlives.Recv()
				return err
			}
			require.NoError(t, renew())

			// Each of these reaches some of the tripwires.
			require.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, 0o600))
			fill(t, direct, 1, 0)
			_ = f.stream.Send(createRequest(&pb.WatchCreateRequest{Key: []byte("/idle"), StartRevision: 1}))
			_ = renew()
			rig.Eventually(t, "the panic to be logged", func() bool { return strings.Contains(proxy.Log(), "tripped "+name) })
			if wire.lasts {
				awaitReason(t, proxy, "panicked")
			}
			renewal := renew()

			if wire.endsKeepAlive {
				require.Equal(t, codes.Unavailable, status.Code(renewal), "%v", renewal)
			}
			if wire.endsWatch {
				f.requireUnavailable().requireStartOf(t, history(t, direct, f.from))
			} else if !wire.stopsCalls {
				f.requireAll(direct)
			}
			if wire.stopsCalls {
				requireRefusal(t, proxy)
			} else {
				write(t, through).stop()
			}
			if wire.lasts {
				require.False(t, proxy.Ready())
			} else {
				proxy.WaitReady()
				_, err := through.KeepAliveOnce(rig.Bounded(t), clientv3.LeaseID(lease))
				require.NoError(t, err)
			}
			requireSays(t, site, "up")
			require.NoError(t, proxy.Reconfigure(proxy.Options))
			require.NoError(t, proxy.Stop())
		})
	}
}

func tripLoop(t *testing.T, binary, name string) {
	dir, site := t.TempDir(), rig.Addr(t)
	require.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, 0o600))
	options := rig.ProxyOptions{
		Binary: binary, Env: []string{"TRIPWIRES=" + dir}, NoWait: true,
		Cluster: "embedded\nleases strict", Handler: "advertise http://" + site + "\nadvertise_group all",
		Sites: siteSaying(site, "up") + block("http://"+rig.Addr(t), "etcd_console") +
			block("http://"+rig.Addr(t), block("reverse_proxy", "dynamic etcd_registry /services/")),
	}
	if name == "a standby" {
		options.Endpoints = []string{rig.StartEtcd(t).Addr}
		options.Cluster = block("standby", "name spare", "client_url "+rig.Addr(t), "peer_url "+rig.Addr(t))
	}
	proxy := rig.StartProxy(t, options)
	rig.Eventually(t, "the panic to be logged", func() bool { return strings.Contains(proxy.Log(), "tripped "+name) })
	awaitReason(t, proxy, "panicked")
	require.False(t, proxy.Ready())
	requireSays(t, site, "up")
	require.NoError(t, proxy.Stop())
}

func tripVerifier(t *testing.T, binary string) {
	addr := rig.Addr(t)
	cert, key, roots := rig.SelfSigned(t, "site")
	site := fmt.Sprintf("https://:%s {\ntls %s %s {\nclient_auth {\nmode require\nverifier faulty\n}\n}\nrespond up\n}", rig.Port(addr), cert, key)
	proxy, direct := proxied(t, rig.ProxyOptions{Binary: binary, Sites: site})
	f := follow(t, proxy.Addr)
	pair, err := tls.LoadX509KeyPair(cert, key)
	require.NoError(t, err)

	visitor := http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{pair}}}}
	_, err = visitor.Get("https://" + addr) //nolint:bodyclose // There is no response.
	require.Error(t, err)
	rig.Eventually(t, "the panic to be logged", func() bool { return strings.Contains(proxy.Log(), "tripped a verifier") })
	require.True(t, proxy.Ready())
	fill(t, direct, 1, 0)
	f.requireAll(direct)
	require.NoError(t, proxy.Stop())
}

func tripOneCluster(t *testing.T, binary string) {
	const name = "the hub, in a create"
	etcd, addr, dir := rig.StartEtcd(t), rig.Addr(t), t.TempDir()
	proxy := rig.StartProxy(t, rig.ProxyOptions{
		Binary: binary, Endpoints: []string{etcd.Addr}, Env: []string{"TRIPWIRES=" + dir},
		Global: "etcd second {\nendpoints " + etcd.Addr + "\n}", Sites: "http://" + addr + " {\netcd_proxy {\ncluster second\n}\n}",
	})
	require.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, 0o600))
	rig.Client(t, addr).Watch(rig.Bounded(t), "key")
	rig.Eventually(t, "the second cluster to say why it is not ready", func() bool {
		_, status := proxy.Get("/etcd/status")
		return strings.Contains(status, "panicked")
	})
	require.True(t, proxy.Ready())
	f := follow(t, proxy.Addr)
	fill(t, etcd.Client(), 1, 0)
	f.requireAll(etcd.Client())
}
