package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	snapshotsServed = measure{Name: "clients served", Unit: asCount, Grows: true, Target: atLeast(1, etcd)}
	snapshotsAdded  = measure{Name: "anonymous memory added", Unit: inBytes, Grows: true, Target: upTo(256 << 20)}
	snapshotsTime   = measure{Name: "time until all are served", Unit: inSeconds, Grows: true}
	snapshotsCPU    = measure{Name: "CPU", Unit: inSeconds, Grows: true}

	pollsCPU    = measure{Name: "CPU per second of waiting, added", Unit: inSeconds, Target: upTo(0.01)}
	pollsMedian = measure{Name: "put to reply, p50", Unit: inSeconds}
	pollsTail   = measure{Name: "put to reply, p99", Unit: inSeconds}
)

// A crowd is how the clients of a snapshots scenario behave.
type crowd struct {
	keys int
	// distinct gives each client a prefix of its own. They nest, so each has all the keys.
	distinct bool
	// busy has clients arrive one by one while the revision moves, some of them to stall.
	busy bool
}

var (
	snapshotsScenario = crowd{keys: 10_000}.scenario("snapshots",
		"1,000 clients at once list 10,000 keys and watch on: event streams on the proxy, Range and Watch on etcd")
	busySnapshotsScenario = crowd{keys: 10_000, busy: true}.scenario("snapshots-busy",
		"the same, arriving over 5 s under a steady writer, beside 100 more that never read")
	distinctSnapshotsScenario = crowd{keys: 2500, distinct: true}.scenario("snapshots-distinct",
		"1,000 clients at once list 3 MB and watch on, each under another prefix")

	longPollsScenario = scenario{
		name:     "long-polls",
		about:    "5,000 long polls wait, each on its own key; then 500 of the keys are put in turn",
		peers:    []peer{proxy},
		measures: []measure{pollsCPU, pollsMedian, pollsTail},
		run:      runLongPolls,
	}
)

func (c crowd) scenario(name, about string) scenario {
	return scenario{
		name: name, about: about, peers: []peer{proxy, etcd},
		measures: []measure{snapshotsServed, snapshotsAdded, snapshotsTime, snapshotsCPU},
		run:      c.run,
	}
}

const publishedPrefix = "/published/"

// A publisher is a peer that offers publishedPrefix, and the etcd behind it.
type publisher struct {
	*trial
	kv   pb.KVClient
	web  *http.Client
	site string
}

func (t *trial) publish() *publisher {
	p := &publisher{trial: t, kv: pb.NewKVClient(t.dial(t.etcd.Addr)), web: &http.Client{Transport: &http.Transport{}}, site: "http://" + rig.Addr(t)}
	t.Cleanup(p.web.CloseIdleConnections)
	t.serve(rig.ProxyOptions{Sites: fmt.Sprintf("%s {\netcd_watch %s\n}\n", p.site, publishedPrefix)})
	return p
}

// get returns a body that is closed when ctx ends, if not before.
func (p *publisher) get(ctx context.Context, query, accept string) (io.ReadCloser, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, p.site+"/?"+query, nil)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Accept", accept)
	resp, err := p.web.Do(req)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode != http.StatusOK {
		return nil, errors.Join(fmt.Errorf("a request was answered %s", resp.Status), resp.Body.Close())
	}
	return resp.Body, nil
}

func (p *publisher) put(ctx context.Context, key string) (rev int64, err error) {
	resp, err := p.kv.Put(ctx, &pb.PutRequest{Key: []byte(key), Value: []byte("changed")})
	return resp.GetHeader().GetRevision(), err
}

// fill writes keys that all begin with stem.
func (p *publisher) fill(ctx context.Context, stem string, keys int) error {
	value := bytes.Repeat([]byte{'v'}, defaultValueSize)
	return inParallel(ctx, (keys+maxTxnOps-1)/maxTxnOps, 8, func(ctx context.Context, batch int) error {
		var txn pb.TxnRequest
		for i := batch * maxTxnOps; i < min(keys, (batch+1)*maxTxnOps); i++ {
			put := &pb.PutRequest{Key: fmt.Appendf(nil, "%s%s%08d", publishedPrefix, stem, i), Value: value}
			txn.Success = append(txn.Success, &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: put}})
		}
		_, err := p.kv.Txn(ctx, &txn)
		return err
	})
}

// A lister lists a prefix, and goes on watching it until ctx ends. One that stalls reads nothing.
type lister func(ctx context.Context, prefix string, stall bool) (keys int, err error)

// listByEvents counts an event's items by their braces, which no key or value here has.
func (p *publisher) listByEvents(ctx context.Context, prefix string, stall bool) (keys int, err error) {
	body, err := p.get(ctx, "prefix="+prefix, "text/event-stream")
	if err != nil || stall {
		return 0, err
	}
	in := bufio.NewReaderSize(body, 32<<10)
	// The data follows the line of the event's id.
	for previous, line := "", ""; previous != "event: snapshot\n"; {
		previous = line
		if line, err = in.ReadString('\n'); err != nil {
			return 0, err
		}
	}
	for {
		part, err := in.ReadSlice('\n')
		keys += bytes.Count(part, []byte{'}'})
		if !errors.Is(err, bufio.ErrBufferFull) {
			return keys - 1, err
		}
	}
}

// rangeLister has a connection of its own.
func (p *publisher) rangeLister() lister {
	conn := p.dial(p.addr)
	return func(ctx context.Context, prefix string, stall bool) (int, error) {
		key := publishedPrefix + prefix
		req := &pb.RangeRequest{Key: []byte(key), RangeEnd: []byte(clientv3.GetPrefixRangeEnd(key))}
		if stall {
			call, err := conn.NewStream(ctx, &grpc.StreamDesc{}, pb.KV_Range_FullMethodName)
			if err != nil {
				return 0, err
			}
			return 0, call.SendMsg(req)
		}
		list, err := pb.NewKVClient(conn).Range(ctx, req)
		if err != nil {
			return 0, err
		}
		keys, rev := len(list.Kvs), list.Header.Revision
		watch, err := pb.NewWatchClient(conn).Watch(ctx)
		if err != nil {
			return 0, err
		}
		create := &pb.WatchCreateRequest{Key: req.Key, RangeEnd: req.RangeEnd, StartRevision: rev + 1}
		if err := watch.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}); err != nil {
			return 0, err
		}
		_, err = watch.Recv()
		return keys, err
	}
}

func (c crowd) run(t *trial) {
	const arrivals, putPause, stallEvery = 5 * time.Second, 2 * time.Millisecond, 11
	p, clients, keys := t.publish(), t.size(1000), t.size(c.keys)
	stem := ""
	if c.distinct {
		stem = strings.Repeat("x", clients)
	}
	if c.busy {
		clients += clients / (stallEvery - 1)
	}
	listers := slices.Repeat([]lister{p.listByEvents}, clients)
	if t.peer == etcd {
		for i := range listers {
			listers[i] = p.rangeLister()
		}
	}
	// open keeps every client connected until the trial ends.
	open, closeAll := context.WithCancel(t.ctx)
	defer closeAll()
	list := func(client int, stall bool) error {
		got, err := listers[client](open, stem[:min(client, len(stem))], stall)
		if err == nil && !stall && got != keys {
			t.condemn(fmt.Errorf("a snapshot has %d keys of %d", got, keys))
		}
		return err
	}

	before := t.phase("write", func(ctx context.Context) error {
		if err := p.fill(ctx, stem, keys); err != nil || t.peer != proxy {
			return err
		}
		return until(ctx, pollInterval, func() bool {
			return t.proxy.Metric("caddy_etcd_revision") > float64((keys+maxTxnOps-1)/maxTxnOps)
		})
	})
	cost := t.phase("list", func(ctx context.Context) error {
		var served atomic.Bool
		var writer errgroup.Group
		writer.Go(func() (err error) {
			for c.busy && err == nil && !served.Load() {
				_, err = p.put(ctx, "/elsewhere")
				time.Sleep(putPause)
			}
			return err
		})
		err := inParallel(ctx, clients, clients, func(ctx context.Context, i int) error {
			if c.busy && sleep(ctx, t.span(arrivals)*time.Duration(i)/time.Duration(clients)) != nil {
				return ctx.Err()
			}
			stall := c.busy && i%stallEvery == stallEvery-1
			err := list(i, stall)
			if err == nil && !stall {
				t.advance(1)
			}
			return err
		})
		served.Store(true)
		return errors.Join(err, writer.Wait())
	})
	t.record(snapshotsServed, float64(t.progress.Load()))
	t.record(snapshotsAdded, cost.peakAnon-before.end.anon)
	t.record(snapshotsTime, cost.wall)
	t.record(snapshotsCPU, cost.cpu)
}

func runLongPolls(t *trial) {
	p, polls := t.publish(), t.size(5000)
	rest := func(ctx context.Context) error { return sleep(ctx, t.span(5*time.Second)) }
	idle := t.phase("idle", rest)

	open, closeAll := context.WithCancel(t.ctx)
	var waiting errgroup.Group
	defer func() {
		closeAll()
		_ = waiting.Wait() // Those that were not woken end with an error.
	}()
	replies := make([]chan []byte, polls)
	t.phase("open", func(ctx context.Context) error {
		for i := range replies {
			replies[i] = make(chan []byte, 1)
			waiting.Go(func() error {
				defer close(replies[i])
				body, err := p.get(open, fmt.Sprintf("key=%d&after=1&timeout=1h", i), "application/json")
				if err != nil {
					return err
				}
				reply, err := io.ReadAll(body)
				replies[i] <- reply
				return errors.Join(err, body.Close())
			})
		}
		if err := until(ctx, 50*pollInterval, func() bool { return t.proxy.Metric("caddy_etcd_watches") == float64(polls) }); err != nil {
			return err
		}
		// The collector has yet to finish with what opening them left.
		return sleep(ctx, time.Second)
	})
	waited := t.phase("wait", rest)
	t.record(pollsCPU, waited.cpu/waited.wall-idle.cpu/idle.wall)

	t.phase("wake", func(ctx context.Context) error {
		lags := make([]float64, t.size(500))
		for i := range lags {
			began := time.Now()
			rev, err := p.put(ctx, publishedPrefix+strconv.Itoa(i))
			if err != nil {
				return err
			}
			if reply := <-replies[i]; !bytes.Contains(reply, fmt.Appendf(nil, `"value":"changed","revision":%d}`, rev)) {
				return fmt.Errorf("the poll for revision %d was answered %q", rev, reply)
			}
			lags[i] = time.Since(began).Seconds()
			t.advance(1)
		}
		slices.Sort(lags)
		quantile := func(q float64) float64 { return lags[int(math.Ceil(q*float64(len(lags))))-1] }
		t.record(pollsMedian, quantile(0.5))
		t.record(pollsTail, quantile(0.99))
		return nil
	})
}
