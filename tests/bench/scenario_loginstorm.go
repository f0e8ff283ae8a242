package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/crypto/bcrypt"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const (
	stormLogins, stormConnections = 10_000, 100
	// stormSpan is how long a storm is measured. All of it would take etcd minutes.
	stormSpan = 15 * time.Second
	// bystanderPatience is etcdctl's timeout for a command.
	bystanderPatience = 5 * time.Second
)

// A loginStorm is many logins at once from one address, beside a bystander at another.
type loginStorm struct {
	name string
	// login is the ith, and verdict is etcd's error for it. User 0 is the bystander.
	login   func(i int) *pb.AuthenticateRequest
	verdict error

	failed, slowest, rate, repeated, repeatedWorst measure
}

func newLoginStorm(name string, verdict error, login func(int) *pb.AuthenticateRequest) loginStorm {
	return loginStorm{
		name: name, login: login, verdict: verdict,
		failed:        measure{Name: name + ": a bystander's calls that fail", Unit: asCount, Target: upTo(0)},
		slowest:       measure{Name: "its slowest call, beside " + name, Unit: inSeconds},
		rate:          measure{Name: name + " judged, over etcd's best rate", Unit: inTimes, Target: &target{Plus: 0.5, AtLeast: true}},
		repeated:      measure{Name: "its repeated login, over one on an idle etcd, beside " + name, Unit: inTimes, Target: upTo(1)},
		repeatedWorst: measure{Name: "its slowest repeated login, beside " + name, Unit: inSeconds},
	}
}

var (
	bestLoginRate = measure{Name: "etcd's best rate of logins", Unit: perSecond}

	loginStorms = []loginStorm{
		newLoginStorm("first logins", nil, func(i int) *pb.AuthenticateRequest { return rightLogin(1 + i) }),
		newLoginStorm("wrong passwords", rpctypes.ErrGRPCAuthFailed, func(i int) *pb.AuthenticateRequest {
			return &pb.AuthenticateRequest{Name: userName(0), Password: fmt.Sprint("guess ", i)}
		}),
	}
)

func rightLogin(user int) *pb.AuthenticateRequest {
	return &pb.AuthenticateRequest{Name: userName(user), Password: password}
}

func loginStormScenario() scenario {
	measures := []measure{bestLoginRate}
	for _, s := range loginStorms {
		measures = append(measures, s.failed, s.slowest, s.rate, s.repeated, s.repeatedWorst)
	}
	return scenario{
		name:     "login-storm",
		about:    "10,000 users log in at once, and then 10,000 guess at the password of a bystander, who puts, gets and logs in",
		peers:    []peer{proxy, etcd},
		tokens:   simpleTokens,
		measures: measures,
		run:      runLoginStorms,
	}
}

func runLoginStorms(t *trial) {
	t.addUsers(1+t.size(stormLogins), bcrypt.DefaultCost)
	alone := t.loginRate(1)
	best := max(alone, t.loginRate(2), t.loginRate(4), t.loginRate(16))
	t.record(bestLoginRate, best)
	for _, s := range loginStorms {
		t.serve(rig.ProxyOptions{})
		s.run(t, alone, best)
		// Neither server may carry what is left of one storm into the next.
		t.server.process.Kill()
		t.exitIfStopped()
		t.restartEtcd()
	}
}

// loginRate is that of etcd itself, with so many logins at a time.
func (t *trial) loginRate(atOnce int) float64 {
	auth, n := pb.NewAuthClient(t.dial(t.etcd.Addr)), max(2*atOnce, t.size(100))
	c := t.phase(fmt.Sprint(atOnce, " at a time"), func(ctx context.Context) error {
		return inParallel(ctx, n, atOnce, func(ctx context.Context, _ int) error {
			_, err := auth.Authenticate(ctx, rightLogin(0))
			return err
		})
	})
	return float64(n) / c.wall
}

// run takes etcd's rates for one login at a time, and at its best.
func (s loginStorm) run(t *trial, alone, best float64) {
	bystander := t.dial(t.addr, rig.From(net.IPv4(127, 0, 0, 2)))
	rig.Login(t, bystander, userName(0), password)
	asRoot := metadata.AppendToOutgoingContext(t.ctx, "token", t.logins.root)
	conns := make([]*grpc.ClientConn, stormConnections)
	for i := range conns {
		conns[i] = t.dial(t.addr)
		rig.Must(t)(pb.NewKVClient(conns[i]).Range(asRoot, &pb.RangeRequest{Key: []byte("key")}))
	}

	var puts, gets, logins steadyCalls
	kv, auth := pb.NewKVClient(bystander), pb.NewAuthClient(bystander)
	loads := []background{
		puts.of(func(ctx context.Context) error {
			_, err := kv.Put(metadata.AppendToOutgoingContext(ctx, "token", t.logins.root), &pb.PutRequest{Key: []byte("key")})
			return err
		}),
		gets.of(func(ctx context.Context) error {
			_, err := kv.Range(metadata.AppendToOutgoingContext(ctx, "token", t.logins.root), &pb.RangeRequest{Key: []byte("key")})
			return err
		}),
		logins.of(func(ctx context.Context) error {
			_, err := auth.Authenticate(ctx, rightLogin(0))
			return err
		}),
	}

	var rate float64
	t.phase(s.name, func(ctx context.Context) error {
		var storm sync.WaitGroup
		defer storm.Wait()
		ctx, hangUp := context.WithCancel(ctx)
		defer hangUp()
		var judged atomic.Int64
		began := time.Now()
		for i := range t.size(stormLogins) {
			storm.Go(func() {
				_, err := pb.NewAuthClient(conns[i%len(conns)]).Authenticate(ctx, s.login(i))
				if errors.Is(err, s.verdict) {
					judged.Add(1)
					t.advance(1)
				} else if err == nil {
					t.condemn(errors.New("a wrong password was accepted"))
				}
			})
		}
		return alongside(ctx, func(ctx context.Context) error {
			err := sleep(ctx, t.span(stormSpan))
			rate = float64(judged.Load()) / time.Since(began).Seconds()
			return err
		}, loads...)
	})
	t.exitIfStopped()
	slices.Sort(logins.times)
	t.record(s.failed, float64(puts.failed+gets.failed+logins.failed))
	t.record(s.slowest, slices.Max(slices.Concat(puts.times, gets.times)).Seconds())
	t.record(s.rate, rate/best)
	t.record(s.repeated, logins.times[len(logins.times)/2].Seconds()*alone)
	t.record(s.repeatedWorst, slices.Max(logins.times).Seconds())
}

// steadyCalls are the results of a call that is made again and again, and at least once.
type steadyCalls struct {
	times  []time.Duration
	failed int
}

func (s *steadyCalls) of(call func(context.Context) error) background {
	return func(ctx context.Context, wanted func() bool) error {
		for {
			brief, cancel := context.WithTimeout(ctx, bystanderPatience)
			began := time.Now()
			if call(brief) != nil {
				s.failed++
			}
			cancel()
			s.times = append(s.times, time.Since(began))
			if err := sleep(ctx, bystanderPause); err != nil || !wanted() {
				return err
			}
		}
	}
}
