package upstream

import (
	"context"
	"encoding/json"
	"errors"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// Alarms are read from Status, which a member answers by itself. Some releases show that only to
// root, but their /health names an alarm to anybody. The Alarm call is the last resort: it goes
// through raft, so it needs a quorum, and writes to every member's log.
const (
	alarmInterval = time.Second
	// pageInterval stands in for alarmInterval while Status is refused, as a page takes a new connection.
	pageInterval = 10 * time.Second
	// alarmCallGap is the least time between two Alarm calls.
	alarmCallGap = 5 * time.Second
	// alarmWait is how long a caller waits for news, before it takes what is known.
	alarmWait = 250 * time.Millisecond
)

// An Alarm is one that a member has raised. It holds for the whole cluster.
type Alarm struct {
	// Member is 0 if etcd does not say.
	Member uint64
	// Type is NOSPACE or CORRUPT.
	Type string
}

// Alarms returns those that were last read. While no member answers, there are none.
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
	for interval := alarmInterval; wake.Sleep(ctx, interval); {
		u.CheckAlarms(ctx)
		interval = alarmInterval
		if u.statusRefused.Load() {
			interval = pageInterval
		}
	}
}

// askForAlarms runs once at a time.
func (u *Upstream) askForAlarms() error {
	lead, rank := u.currentLead()
	if rank == unusable {
		u.alarms.Store(nil)
		return ErrUnreachable
	}
	status, err := lead.status(lead.ctx)
	u.statusRefused.Store(Denied(err))
	if !Denied(err) {
		if err == nil {
			u.alarms.Store(new(alarmsIn(status)))
		}
		return err
	}

	ctx, cancel := context.WithTimeout(lead.ctx, lateTicks*tick)
	defer cancel()
	alarms, err := lead.alarmsOnPage(ctx)
	if err != nil && time.Since(u.alarmCallAt) >= alarmCallGap {
		u.alarmCallAt = time.Now()
		alarms, err = lead.listAlarms()
	}
	if err == nil {
		u.alarms.Store(&alarms)
	}
	return err
}

// alarmsOnPage reads /health, which names the first alarm that the query does not exclude.
func (c *conn) alarmsOnPage(ctx context.Context) (alarms []Alarm, _ error) {
	query := url.Values{"serializable": {"true"}}
	for range pb.AlarmType_name {
		body, err := c.page(ctx, "/health?"+query.Encode(), nil)
		var answer struct{ Health, Reason string }
		_ = json.Unmarshal(body, &answer) // Another page says nothing.
		if answer.Health == "true" {
			return alarms, nil
		}
		name, isAlarm := strings.CutPrefix(answer.Reason, "ALARM ")
		if !isAlarm {
			return nil, errors.Join(errNoAlarmPage, err)
		}
		alarms = append(alarms, Alarm{Type: name})
		query.Add("exclude", name)
	}
	return nil, errNoAlarmPage
}

var errNoAlarmPage = errors.New("/health does not say which alarms there are")

func (c *conn) listAlarms() (alarms []Alarm, _ error) {
	ctx, cancel := context.WithTimeout(c.ctx, lateTicks*tick)
	defer cancel()
	resp, err := pb.NewMaintenanceClient(c.own).Alarm(ctx, &pb.AlarmRequest{Action: pb.AlarmRequest_GET})
	for _, a := range resp.GetAlarms() {
		alarms = append(alarms, Alarm{a.MemberID, a.Alarm.String()})
	}
	return alarms, err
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
