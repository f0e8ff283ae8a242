package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"golang.org/x/crypto/bcrypt"
	"google.golang.org/grpc"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// These are the workloads in which the proxy has most to ask etcd, for the least that it saves.
var rightsLoad = measure{Name: "etcd's CPU per client", Unit: inSeconds, Target: atMost(1, etcd)}

var (
	fewWatchesScenario = rights{users: 2000, watches: 4}.scenario("few-watches",
		"2,000 users connect over TLS, and each watches four keys under its role's prefix")
	singleKeysScenario = rights{users: 100, watches: 200, singly: true}.scenario("single-keys",
		"100 users connect over TLS, and each watches 200 keys that its role names one by one")
)

// rights are users who have logged in, and create one watch after another, as clientv3 does.
type rights struct {
	users, watches int
	singly         bool
}

func (r rights) scenario(name, about string) scenario {
	return scenario{name: name, about: about, peers: []peer{proxy, etcd}, tls: true, tokens: simpleTokens, measures: []measure{rightsLoad}, run: r.run}
}

func (r rights) run(t *trial) {
	users, prefix := t.size(r.users), groupPrefix(0)
	key := func(i int) string { return fmt.Sprint(prefix, i) }
	t.addUsers(users, bcrypt.MinCost)
	if r.singly {
		admin := clientv3.NewAuthFromAuthClient(pb.NewAuthClient(t.dial(t.etcd.Addr, as(t.logins.root))), nil)
		all, end := workload{}.everything()
		rig.Must(t)(admin.RoleRevokePermission(t.ctx, "tenant", string(all), string(end)))
		for i := range r.watches {
			rig.Permit(t, admin, "tenant", rig.Permission{Kind: clientv3.PermissionType(clientv3.PermRead), Key: key(i)})
		}
	}
	t.serve(rig.ProxyOptions{})
	conns, auth := make([]*grpc.ClientConn, users), pb.NewAuthClient(t.dial(t.addr))
	for i := range conns {
		resp, err := auth.Authenticate(t.ctx, rightLogin(i))
		rig.Must(t)(resp, err)
		conns[i] = t.dial(t.addr, as(resp.Token))
	}
	c := t.phase("watch", func(ctx context.Context) error {
		err := inParallel(ctx, users, livesStarting, func(_ context.Context, i int) error {
			stream, err := pb.NewWatchClient(conns[i]).Watch(t.ctx)
			for n := 0; n < r.watches && err == nil; n++ {
				err = createWatch(stream, key(n))
			}
			return err
		})
		// The proxy asks again about the watches that it let in on an earlier answer.
		return errors.Join(err, sleep(ctx, 2*time.Second))
	})
	t.record(rightsLoad, c.etcdCPU/float64(users))
}

func createWatch(stream pb.Watch_WatchClient, key string) error {
	_ = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte(key)}}}) // Recv has the reason.
	resp, err := stream.Recv()
	if resp.GetCanceled() {
		return errors.New(resp.CancelReason)
	}
	return err
}

const (
	issuerLease = 10 * time.Second
	issuerSpan  = 30 * time.Second
)

var (
	issuerRenewalLoad = measure{Name: "of that, to renew for 30 s", Unit: inSeconds, Target: atMost(1, etcd)}
	issuerRequests    = measure{Name: "requests at etcd per client meanwhile", Unit: asCount}
)

var issuerScenario = scenario{
	name:     "issuer",
	about:    "1,500 clients that are known by certificates, which a wildcard matches, connect and hold a lease of 10 s",
	peers:    []peer{proxy, etcd},
	measures: []measure{rightsLoad, issuerRenewalLoad, issuerRequests, lifeLost},
	run:      runIssuer,
}

func runIssuer(t *trial) {
	ca, n := rig.NewAuthority(t), t.size(1500)
	server, own := ca.Issue("server"), ca.Issue("mirror")
	t.etcd.Kill()
	t.startEtcd(rig.EtcdOptions{ClientTLS: ca.Trusting(ca.Issue("root")), Flags: append(t.tokenFlags(simpleTokens),
		"--cert-file="+server.Cert, "--key-file="+server.Key, "--client-cert-auth", "--trusted-ca-file="+ca.File)})
	t.logIn()
	t.addUsers(n, bcrypt.MinCost)
	site := rig.Addr(t)
	t.serve(rig.ProxyOptions{
		Cluster: fmt.Sprintf("tls {\nca %s\ncert %s\nkey %s\n}", ca.File, own.Cert, own.Key),
		Global:  "servers {\nprotocols h1 h2 h2c\nstrict_sni_host insecure_off\n}",
		Sites: fmt.Sprintf("https://:%s {\ntls %s %s {\nclient_auth {\nmode require_and_verify\ntrust_pool file %s\n}\n}\netcd_proxy {\nidentity user* {\nissuer %[4]s %s\n}\n}\n}",
			rig.Port(site), server.Cert, server.Key, ca.File, ca.KeyFile),
	})
	if t.peer == etcd {
		site = t.etcd.Addr
	}
	configs := make([]*tls.Config, n)
	for i := range configs {
		configs[i] = ca.Trusting(ca.Issue(userName(i)))
	}

	p := &population{trial: t, clients: make([]lifeClient, n)}
	t.Cleanup(p.close)
	joined := t.phase("join", func(ctx context.Context) error {
		return inParallel(ctx, n, livesStarting, func(ctx context.Context, i int) (err error) {
			c := &p.clients[i]
			c.client, err = clientv3.New(clientv3.Config{Context: t.ctx, Endpoints: []string{site}, TLS: configs[i], Logger: zap.NewNop()})
			if err != nil {
				return err
			}
			return p.hold(ctx, c, issuerLease)
		})
	})
	const requests = "grpc_server_msg_received_total"
	before := t.etcd.Metric(requests)
	held := t.phase("hold", func(ctx context.Context) error { return sleep(ctx, t.span(issuerSpan)) })
	t.record(rightsLoad, (joined.etcdCPU+held.etcdCPU)/float64(n))
	t.record(issuerRenewalLoad, held.etcdCPU/float64(n))
	t.record(issuerRequests, (t.etcd.Metric(requests)-before)/float64(n))
	t.record(lifeLost, float64(p.leasesLost()))
}
