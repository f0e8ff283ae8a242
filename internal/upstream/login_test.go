package upstream

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A slowLogins is a cluster with auth on, which answers no login until finish is called.
type slowLogins struct {
	endpoints []Endpoint
	relays    []*rig.Relay
	releases  []func()
}

func startSlowLogins(t *testing.T, size int) (s slowLogins) {
	t.Helper()
	etcd := rig.Cluster(t, size, rig.EtcdOptions{Flags: []string{"--bcrypt-cost=4"}})
	rig.EnableAuth(t, etcd.Client(), "secret")
	for _, m := range etcd.Members {
		relay := rig.NewRelay(t, m.Addr)
		s.endpoints = append(s.endpoints, endpoint(t, relay.Addr))
		s.relays = append(s.relays, relay)
		s.releases = append(s.releases, relay.Hold(pb.Auth_Authenticate_FullMethodName))
	}
	return s
}

func (s slowLogins) finish() {
	for _, release := range s.releases {
		release()
	}
}

func (s slowLogins) calls(method string) (count int) {
	for _, relay := range s.relays {
		count += relay.Calls(method)
	}
	return count
}

func (s slowLogins) logins() int { return s.calls(pb.Auth_Authenticate_FullMethodName) }

// connections counts the watch streams, as each new connection opens one to ask who answers.
func (s slowLogins) connections() int { return s.calls(pb.Watch_Watch_FullMethodName) }

// requireOneLogin gives up a call in the middle of its login, and then makes it again.
func (s slowLogins) requireOneLogin(t *testing.T, call func(context.Context) error) {
	t.Helper()
	impatient, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	failed := make(chan error, 1)
	go func() { failed <- call(impatient) }()
	rig.Eventually(t, "the login to begin", func() bool { return s.logins() > 0 })
	giveUp()
	require.Equal(t, codes.Canceled, status.Code(<-failed))

	s.finish()
	require.NoError(t, call(t.Context()))
	require.Equal(t, 1, s.logins())
}

func TestNewConnectionsWaitForTheLoginThatIsUnderWay(t *testing.T) {
	const members = 2
	etcd := startSlowLogins(t, members)
	up := start(t, Config{Endpoints: etcd.endpoints, Username: "root", Password: "secret"})
	rig.Eventually(t, "the proxy to try again and again", func() bool { return etcd.connections() >= 16 })

	etcd.finish()
	rig.Eventually(t, "the proxy to be served", func() bool { return up.Fault() == nil })
	_, err := pb.NewKVClient(up.Own()).Range(t.Context(), &pb.RangeRequest{Key: []byte("k")})
	require.NoError(t, err)
	require.Equal(t, members, etcd.logins())
}

func TestTheProxysLoginOutlastsItsCaller(t *testing.T) {
	etcd := startSlowLogins(t, 1)
	own := newOwnConn(rig.Conn(t, etcd.relays[0].Addr), &login{user: "root", password: "secret"}, new(address))
	own.answeredBy(1, true)
	etcd.requireOneLogin(t, func(ctx context.Context) error {
		_, err := pb.NewKVClient(own).Range(ctx, &pb.RangeRequest{Key: []byte("k")})
		return err
	})
}

func TestAnIdentitysLoginOutlastsItsCaller(t *testing.T) {
	etcd := startSlowLogins(t, 1)
	up := running(t, etcd.relays[0].Addr)
	etcd.requireOneLogin(t, func(ctx context.Context) error {
		_, err := pb.NewKVClient(up.Callers()).Range(WithIdentity(ctx, Identity{User: "root", Password: "secret"}), &pb.RangeRequest{Key: []byte("k")})
		return err
	})
}
