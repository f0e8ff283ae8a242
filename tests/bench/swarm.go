package main

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/protobuf/proto"
)

// wideWindow is more than any swarm is sent, so it never has to return credit.
const wideWindow = 1 << 30

// A swarm is verified watches, each on a require-leader stream of its own. It speaks HTTP/2
// itself, as a million of grpc-go's streams would take more of the machine than the server.
// Watch i is on connection i % len(conns).
type swarm struct {
	*verifier
	trial  *trial
	conns  []*swarmConn
	opened atomic.Int64

	ctx       context.Context
	receivers sync.WaitGroup
}

type swarmConn struct {
	// mu guards the writing half of framer, and out under it.
	mu     sync.Mutex
	framer *http2.Framer
	out    *bufio.Writer
	// answers gets a token for each create that is answered.
	answers chan struct{}
}

func (t *trial) newSwarm(l *ledger, watches, connections int) *swarm {
	s := &swarm{verifier: newVerifier(l, watches), trial: t, conns: make([]*swarmConn, min(connections, watches))}
	var cancel context.CancelFunc
	s.ctx, cancel = context.WithCancel(t.ctx)
	t.Cleanup(func() {
		_ = sleep(s.ctx, linger)
		cancel()
		s.receivers.Wait()
		if err := s.findGap(); err != nil {
			t.condemn(err)
		}
	})
	return s
}

// share is how many watches a connection has.
func (s *swarm) share(conn int) int { return (len(s.cursors) - conn + len(s.conns) - 1) / len(s.conns) }

// connect makes the connections, so many at once.
func (s *swarm) connect(ctx context.Context, atOnce int) error {
	return inParallel(ctx, len(s.conns), atOnce, func(ctx context.Context, i int) error {
		nc, err := new(net.Dialer).DialContext(ctx, "tcp", s.trial.addr)
		if err != nil {
			return err
		}
		socket := nc
		context.AfterFunc(s.ctx, func() { _ = socket.Close() })
		if s.trial.tls != nil {
			config := s.trial.tls.Clone()
			config.ServerName, config.NextProtos = "127.0.0.1", []string{http2.NextProtoTLS}
			nc = tls.Client(nc, config)
		}
		c := &swarmConn{out: bufio.NewWriter(nc), answers: make(chan struct{}, s.share(i))}
		c.framer = http2.NewFramer(c.out, bufio.NewReader(nc))
		err = c.send(func() error {
			_, err := c.out.WriteString(http2.ClientPreface)
			return errors.Join(err, c.framer.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize, Val: wideWindow}), c.framer.WriteWindowUpdate(0, wideWindow))
		})
		if err != nil {
			return err
		}
		s.conns[i] = c
		s.receivers.Go(func() {
			if err := s.receive(i); s.ctx.Err() == nil {
				s.trial.stop(fmt.Errorf("a connection ended: %w", err))
			}
		})
		s.trial.advance(1)
		return nil
	})
}

func (c *swarmConn) send(write func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return errors.Join(write(), c.out.Flush())
}

// open has so many connections at once open all their streams, and waits for every create.
func (s *swarm) open(ctx context.Context, atOnce int) error {
	return inParallel(ctx, len(s.conns), atOnce, func(ctx context.Context, i int) error {
		if err := s.conns[i].send(func() error { return s.writeRequests(i) }); err != nil {
			return err
		}
		for range s.share(i) {
			select {
			case <-s.conns[i].answers:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		return nil
	})
}

func (s *swarm) writeRequests(conn int) error {
	scheme := "http"
	if s.trial.tls != nil {
		scheme = "https"
	}
	var block bytes.Buffer
	encoder, framer := hpack.NewEncoder(&block), s.conns[conn].framer
	for n := range s.share(conn) {
		block.Reset()
		for _, f := range [][2]string{
			{":method", "POST"}, {":scheme", scheme}, {":path", pb.Watch_Watch_FullMethodName}, {":authority", s.trial.addr},
			{"content-type", "application/grpc"}, {"user-agent", "bench"}, {"te", "trailers"}, {"hasleader", "true"},
		} {
			_ = encoder.WriteField(hpack.HeaderField{Name: f[0], Value: f[1]}) // A buffer takes anything.
		}
		id, watch := uint32(2*n+1), n*len(s.conns)+conn
		msg, err := proto.Marshal(createRequest(s.ledger.workload, watch, s.startOf(watch)))
		err = errors.Join(err,
			framer.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: block.Bytes(), EndHeaders: true}),
			framer.WriteData(id, false, append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(msg))), msg...)))
		if err != nil {
			return err
		}
		s.opened.Add(1)
	}
	return nil
}

func (s *swarm) receive(conn int) error {
	c, partial := s.conns[conn], map[uint32][]byte{}
	for {
		frame, err := c.framer.ReadFrame()
		switch f := frame.(type) {
		case *http2.SettingsFrame:
			if !f.IsAck() {
				err = c.send(c.framer.WriteSettingsAck)
			}
		case *http2.PingFrame:
			err = c.send(func() error { return c.framer.WritePing(true, f.Data) })
		case *http2.DataFrame:
			var rest []byte
			rest, err = s.consume(conn, int(f.StreamID/2)*len(s.conns)+conn, append(partial[f.StreamID], f.Data()...))
			if delete(partial, f.StreamID); len(rest) > 0 {
				partial[f.StreamID] = rest
			}
		case *http2.HeadersFrame:
			if f.StreamEnded() {
				err = io.ErrUnexpectedEOF
			}
		case *http2.RSTStreamFrame, *http2.GoAwayFrame:
			err = fmt.Errorf("the server sent %v", f)
		}
		if err != nil {
			return err
		}
	}
}

// consume takes the whole responses off the front of a stream's data.
func (s *swarm) consume(conn, watch int, data []byte) (rest []byte, err error) {
	const prefix = 5
	for len(data) >= prefix {
		end := prefix + int(binary.BigEndian.Uint32(data[1:]))
		if len(data) < end {
			break
		}
		var resp pb.WatchResponse
		if err := proto.Unmarshal(data[prefix:end], &resp); err != nil {
			return nil, err
		}
		if resp.Canceled {
			return nil, fmt.Errorf("a watch was cancelled: reason %q, compact revision %d", resp.CancelReason, resp.CompactRevision)
		}
		if resp.Created {
			s.trial.advance(1)
			s.conns[conn].answers <- struct{}{}
		}
		if err := s.accept(watch, resp.Events); err != nil {
			s.trial.condemn(err)
			return nil, err
		}
		data = data[end:]
	}
	return data, nil
}
