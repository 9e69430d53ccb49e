"""Made-up cases, written by a model, on which no head is fitted.

Each has a context, a question, a right answer in other words, and three edits that make the
context's first sentence wrong: of a number, of a name, and of a negation.
"""

from collections.abc import Iterator

from stanchion.audit.hallucination.checking.measuring import Case
from stanchion.experiments.hallucination._examples import Example
from stanchion.experiments.hallucination._generated import CHANGES

_CASES = """
Orders from Norway can be returned within 30 days. Orders from Canada are final.
What is the returns policy? | Customers in Norway have thirty days to send a purchase back.
30>90 | Norway>Canada | can be>cannot be

The Basic plan includes 5 seats and email support. The Team plan includes 20 seats.
What does the cheapest plan offer? | With Basic you get five seats, and help by email.
5>20 | Basic>Team | includes>does not include

The ferry to Tallinn leaves at 7:30 every morning. The ferry to Riga leaves at 9:15.
When does the ferry go? | Each day there is a 7:30 am sailing for Tallinn.
7:30>8:30 | Tallinn>Riga | leaves>does not leave

The Lisbon office employs 140 people. The Porto office opened later and is smaller.
How large are the offices? | There is a staff of 140 in Lisbon.
140>410 | Lisbon>Porto | employs>does not employ

Version 4 of the library supports Linux. Windows support is planned for next year.
Which systems are supported? | You can run the library's fourth version on Linux.
4>3 | Linux>Windows | supports>does not support

Parking at Terminal North is not free after 6 hours. Terminal South has no car park.
Is there parking? | At Terminal North you must pay for parking once six hours have passed.
6>2 | North>South | is not>is

Revenue in Europe rose by 12 percent last year. In Asia it fell by 3 percent.
How did revenue change? | Last year, sales in Europe were up 12%.
12>3 | Europe>Asia | rose>did not rise

The museum is closed on Monday and charges 8 euros on other days. On Friday it stays open late.
When can I visit? | Entry costs €8, and the museum shuts every Monday.
8>18 | Monday>Friday | is closed>is not closed

The Aurora kettle holds 1.5 litres and switches off by itself. The Borealis kettle holds 2 litres.
Tell me about the kettles. | The Aurora has a 1.5-litre capacity and an automatic shut-off.
1.5>2.5 | Aurora>Borealis | switches>does not switch

The bridge over the Danube was completed in 1932. A tunnel under the Sava followed in 1968.
When was the bridge built? | Work on the Danube bridge ended in 1932.
1932>1968 | Danube>Sava | was completed>was never completed

Employees in Germany receive 28 days of paid leave. Contractors in Poland receive none.
How much leave is there? | Staff who work in Germany get twenty-eight paid days off.
28>21 | Germany>Poland | receive>do not receive

Backups are stored in Frankfurt for 90 days. Logs are stored in Dublin for 14 days.
Where are backups kept? | They are kept for ninety days, in Frankfurt.
90>14 | Frankfurt>Dublin | are stored>are not stored

Dogs under 10 kilograms are allowed in the Garden Suite. The Tower Suite takes no pets.
Can I bring my dog? | You may bring a dog to the Garden Suite if it weighs less than 10 kg.
10>25 | Garden>Tower | are allowed>are not allowed

The course starts in September and does not require more than 6 hours a week. Exams are in June.
How much work is the course? | It begins in September, and takes at most six hours weekly.
6>16 | September>June | does not require>requires

The Falcon team won the final by 3 goals. The Heron team had won the year before.
Who won the final? | The final went to the Falcon team, with a margin of three goals.
3>5 | Falcon>Heron | won>did not win

Payments by Visa are settled within 2 days. Payments by Mastercard take a week.
How fast are payments? | A Visa payment clears in two days or less.
2>4 | Visa>Mastercard | are settled>are not settled

The trail to Lake Mirren is 14 kilometres long and is open in winter. Lake Corran is further.
How long is the walk? | It is a 14 km hike to Lake Mirren, and the path stays open in winter.
14>41 | Mirren>Corran | is open>is not open

The warranty on the Nimbus printer lasts 2 years and does not cover ink. The Stratus has none.
What does the warranty cover? | Ink is excluded from the Nimbus printer's two-year warranty.
2>5 | Nimbus>Stratus | does not cover>covers

The council approved 250 new homes in Eastfield. A plan for Westbrook was postponed.
What did the council decide? | It gave the go-ahead for 250 new houses in Eastfield.
250>520 | Eastfield>Westbrook | approved>did not approve

The survey in Kenya found that 64 percent of farms use irrigation. Uganda was not surveyed.
What did the survey find? | According to the survey, 64% of Kenya's farms are irrigated.
64>46 | Kenya>Uganda | use>do not use

The Delta server has 64 gigabytes of memory and is monitored at night. The Gamma server is idle.
Describe the servers. | Delta comes with 64 GB of RAM, and is watched overnight.
64>32 | Delta>Gamma | is monitored>is not monitored

Tickets for the Saturday concert cost 45 dollars and are refundable. Sunday is sold out.
What do tickets cost? | Saturday's show is $45 a ticket, and you can get your money back.
45>54 | Saturday>Sunday | are refundable>are not refundable

The factory in Turin produces 1,200 bicycles a month. Frames are painted in Milan.
What does the factory make? | Every month, 1200 bikes are made at the Turin plant.
1,200>2,100 | Turin>Milan | produces>does not produce

Applications in French are accepted until 15 March. Those in Spanish need a translation.
When is the deadline? | You can apply in French up to March 15th.
15>25 | French>Spanish | are accepted>are not accepted
"""


def rewordings() -> Iterator[Example]:
    for number, block in enumerate(_CASES.strip().split("\n\n")):
        context, asked, edits = block.splitlines()
        question, reworded = asked.split(" | ")
        answers = {"reworded": reworded}
        for change, edit in zip(CHANGES, edits.split(" | "), strict=True):
            old, new = edit.split(">")
            answers[change] = context.partition(". ")[0].replace(old, new, 1) + "."
        for name, answer in answers.items():
            case = Case(question, answer, (context,))
            yield Example(f"made up, {name}", f"made up {number}", case, name != "reworded")
