package upstream

import (
	"context"
	"regexp"
	"strconv"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// Alarms are read from Status, which a member answers by itself. The Alarm call goes through
// raft, so it would need a quorum, and write to every member's log.
const (
	alarmInterval = time.Second
	// alarmWait is how long a caller waits for news, before it takes what is known.
	alarmWait = 250 * time.Millisecond
)

// An Alarm is one that a member has raised. It holds for the whole cluster.
type Alarm struct {
	Member uint64
	// Type is NOSPACE or CORRUPT.
	Type string
}

// Alarms returns those of the last second or so. While no member answers, there are none.
func (u *Upstream) Alarms() []Alarm {
	if alarms := u.alarms.Load(); alarms != nil {
		return *alarms
	}
	return nil
}

// CheckAlarms brings Alarms up to date, if etcd is prompt. Callers that come together share one question.
func (u *Upstream) CheckAlarms(ctx context.Context) {
	select {
	case <-u.alarmCheck.DoChan("", func() (any, error) { return nil, contain.Do(u.askForAlarms) }):
	case <-time.After(alarmWait):
	case <-ctx.Done():
	}
}

func (u *Upstream) pollAlarms(ctx context.Context) {
	for wake.Sleep(ctx, alarmInterval) {
		u.CheckAlarms(ctx)
	}
}

func (u *Upstream) askForAlarms() error {
	lead, rank := u.currentLead()
	if rank == unusable {
		u.alarms.Store(nil)
		return ErrUnreachable
	}
	status, err := lead.status(lead.ctx)
	if err == nil {
		u.alarms.Store(new(alarmsIn(status)))
	}
	return err
}

// status needs no quorum.
func (c *conn) status(ctx context.Context) (*pb.StatusResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, lateTicks*tick)
	defer cancel()
	return pb.NewMaintenanceClient(c.own).Status(withoutLeader(ctx), &pb.StatusRequest{})
}

// alarmText is an AlarmMember in protobuf's text format, whose spacing varies.
var alarmText = regexp.MustCompile(`^(?:memberID:(\d+)\W+)?alarm:(\w+)`)

func alarmsIn(status *pb.StatusResponse) (alarms []Alarm) {
	for _, text := range status.Errors {
		if found := alarmText.FindStringSubmatch(text); found != nil {
			member, _ := strconv.ParseUint(found[1], 10, 64)
			alarms = append(alarms, Alarm{member, found[2]})
		}
	}
	return alarms
}
