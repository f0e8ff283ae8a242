package logins

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/internal/authtoken"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A named proxy needs to know its users, and logs each call's.
type namedProxy struct {
	*rig.Proxy
	log rig.AuditLog
}

func startNamed(t *testing.T, upstream, handler string) namedProxy {
	t.Helper()
	log, global := rig.NewAuditLog(t)
	return namedProxy{rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{upstream}, Cluster: asRoot, Global: global, Handler: "audit\n" + handler}), log}
}

// writers returns the client of each put that has succeeded.
func (p namedProxy) writers() (clients []string) {
	for _, entry := range p.log.Entries() {
		if entry.Method == "KV/Put" && entry.Code == "OK" {
			clients = append(clients, entry.Client)
		}
	}
	return clients
}

func requireWrittenByAlice(t *testing.T, puts int, proxies ...namedProxy) {
	t.Helper()
	var all []string
	rig.Eventually(t, "each put's entry", func() bool {
		all = nil
		for _, p := range proxies {
			all = append(all, p.writers()...)
		}
		return len(all) >= puts
	})
	require.Equal(t, slices.Repeat([]string{"user:alice"}, puts), all)
}

func aliceAt(t *testing.T, endpoints ...string) *clientv3.Client {
	return rig.ClientWith(t, clientv3.Config{Endpoints: endpoints, Username: "alice", Password: alicePassword})
}

func write(ctx context.Context, conn *grpc.ClientConn, token string) error {
	_, err := pb.NewKVClient(conn).Put(metadata.AppendToOutgoingContext(ctx, "token", token), &pb.PutRequest{Key: []byte("alice/key")})
	return err
}

func TestEveryProxyKnowsTheUserOfASimpleToken(t *testing.T) {
	t.Parallel()
	etcd := startEtcd(t)
	const limit = "limit user:alice {\nwatches 1\n}"
	a, b, c := startNamed(t, etcd.Addr, limit), startNamed(t, etcd.Addr, limit), startNamed(t, etcd.Addr, limit)
	before := judged(etcd)
	client, puts := aliceAt(t, a.Addr, b.Addr, c.Addr), 0
	rig.Eventually(t, "a put through each", func() bool {
		rig.Put(t, client, "alice/key", "")
		puts++
		return len(a.writers())*len(b.writers())*len(c.writers()) > 0
	})
	requireWrittenByAlice(t, puts, a, b, c)
	require.Equal(t, before+1, judged(etcd), "no proxy had it log in again")

	token := rig.Login(t, rig.Conn(t, a.Addr), "alice", alicePassword)
	a.Restart()
	a.WaitReady()
	stream, err := pb.NewWatchClient(rig.Conn(t, a.Addr)).Watch(metadata.AppendToOutgoingContext(rig.Bounded(t), "token", token))
	require.NoError(t, err)
	for _, refusal := range []string{"", "etcd_proxy: this client has reached its limit on watches (1)"} {
		require.NoError(t, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte("alice/key")}}}))
		resp, err := stream.Recv()
		require.NoError(t, err)
		require.Equal(t, refusal, resp.CancelReason)
	}
}

func TestATokenCannotGoWithoutItsNameOrUnderAnother(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), startEtcd(t)
	issuer, other := startNamed(t, etcd.Addr, ""), startNamed(t, etcd.Addr, "")
	token, conn := rig.Login(t, rig.Conn(t, issuer.Addr), "alice", alicePassword), rig.Conn(t, other.Addr)
	bare := authtoken.Bare(token)
	for _, forged := range []string{bare, authtoken.WithName(bare, "root"), authtoken.WithName(bare, "nobody"), bare + "~1~a.b"} {
		require.ErrorIs(t, write(ctx, conn, forged), rpctypes.ErrGRPCInvalidAuthToken, forged)
	}
	status, body := rig.Fetch(t, http.MethodPost, "http://"+other.Addr+"/v3/kv/put", `{"key":"YWxpY2Uva2V5"}`, "Authorization", token)
	require.Equal(t, http.StatusOK, status, body)
	require.NoError(t, write(ctx, conn, authtoken.WithName(bare, "root")), "the token is known by now")
	requireWrittenByAlice(t, 2, other)
}

func TestANamePassesThroughEveryTierAndHandler(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), startEtcd(t)
	token := rig.Login(t, rig.Conn(t, startNamed(t, etcd.Addr, "").Addr), "alice", alicePassword)
	upper := startNamed(t, etcd.Addr, "")
	plain, lower := startProxy(t, upper.Addr), startNamed(t, upper.Addr, "reads mirror")
	for _, addr := range []string{plain.Addr, lower.Addr, startProxy(t, etcd.Addr).Addr} {
		conn := rig.Conn(t, addr)
		require.NoError(t, write(ctx, conn, token))
		require.NoError(t, read(ctx, conn, token, "alice/key"))
	}
	require.NoError(t, write(ctx, rig.Conn(t, upper.Addr), rig.Login(t, rig.Conn(t, lower.Addr), "alice", alicePassword)))
	requireWrittenByAlice(t, 3, upper)
	requireWrittenByAlice(t, 1, lower)
}

func TestWithAdvertiseMembersTokensGoBetweenProxyAndEtcd(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), startEtcd(t)
	proxy, direct := rig.Conn(t, startNamed(t, etcd.Addr, "advertise members").Addr), rig.Conn(t, etcd.Addr)
	require.NoError(t, write(ctx, direct, rig.Login(t, proxy, "alice", alicePassword)))
	require.NoError(t, write(ctx, proxy, rig.Login(t, direct, "alice", alicePassword)))
}

func TestClientsMoveBetweenTheReleasedProxyAndThisOne(t *testing.T) {
	t.Parallel()
	etcd := startEtcd(t)
	old := rig.StartProxy(t, rig.ProxyOptions{Binary: rig.Binary(t, "released"), Endpoints: []string{etcd.Addr}, Cluster: asRoot, Handler: "audit"})
	current := startNamed(t, etcd.Addr, "")
	balancer := rig.NewLink(t, old.Addr)
	client := aliceAt(t, balancer.Addr)
	events := client.Watch(rig.Bounded(t), "alice/key", clientv3.WithRev(1))
	for _, addr := range []string{current.Addr, old.Addr, current.Addr} {
		balancer.Retarget(addr)
		balancer.Drop()
		rig.Must(t)(client.Get(rig.Bounded(t), "alice/key"))
		revision := rig.Put(t, client, "alice/key", "")
		require.Equal(t, revision, (<-events).Header.Revision)
	}
	requireWrittenByAlice(t, 2, current)
}

func TestAnExemptFleetIsNotLimitedForItsBalancersAddress(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), startEtcd(t)
	const limits = "limit {\ncalls 1\n}\nlimit user:alice"
	last, proxy := startNamed(t, etcd.Addr, limits), startNamed(t, etcd.Addr, limits)
	conn := rig.Conn(t, proxy.Addr)
	comeBack := func(ctx context.Context) {
		var fleet errgroup.Group
		for range 300 {
			fleet.Go(func() error {
				token, err := logIn(ctx, conn, "alice", alicePassword)
				return errors.Join(err, read(t.Context(), conn, token, "alice/key"))
			})
		}
		require.NoError(t, fleet.Wait())
	}
	comeBack(ctx)
	require.Zero(t, proxy.Metric("caddy_etcd_refusals_total"))

	// A guesser at that address is held to the limit, however many of its guesses wait together.
	before, began := judged(etcd), time.Now()
	var guesser errgroup.Group
	for i := range 100 {
		guesser.Go(func() error {
			_, err := logIn(ctx, conn, "root", fmt.Sprint("guess ", i))
			if errors.Is(err, rpctypes.ErrGRPCAuthFailed) || errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests) {
				return nil
			}
			return fmt.Errorf("a guess got: %w", err)
		})
	}
	require.NoError(t, guesser.Wait())
	require.LessOrEqual(t, float64(judged(etcd)-before), 8+time.Since(began).Seconds())

	// clientv3 brings its last token to a login, and so is known apart from the guesser.
	comeBack(metadata.AppendToOutgoingContext(ctx, "token", rig.Login(t, rig.Conn(t, last.Addr), "alice", alicePassword)))
}
